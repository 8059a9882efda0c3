// The outer loops of attention. The microkernel is in simd/attention_tile.h.
#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>

#include "hadamard.h"
#include "kernels.h"
#include "spans.h"

namespace freetoken {
namespace {

// A group's tiles share each chunk while it is in the core's cache.
constexpr int kMaxGroupQueries = 16 * kMaxTileQueries;
// A group is split if it is more than this share of one thread's work, as long as the splits' states fit the limit.
constexpr int kMinTasksPerThread = 8;
constexpr int64_t kMaxSplitFloats = 16 << 20;
// A conversion to float32 takes a port from the multiply-adds, so for this many tiles a chunk is converted only once.
// Wider heads than this would then not fit in the core's cache. Both were tuned on a Zen 1.
constexpr int kMinTilesToWiden = 3;
constexpr int kMaxHeadDimToWiden = 128;
// How far the prefetches run ahead. A tile passes over a chunk's values several times, and the next tile over its keys
// again, so the whole chunk must have arrived when it starts.
constexpr int kPrefetchRuns = 2 * kChunkPages;

// One call of `attention`.
//
// A query is one head of one row. Those of one KV head are numbered row * queries_per_kv + head, and a group is a range
// of them from one span. Normally a task is a group, and merges its chunks as it goes. If that would leave threads
// idle, each of the group's chunks is a task, and the last to finish merges them. Both ways merge the same states in
// the same order, so the choice changes no bit.
class Attention {
 public:
  Attention(Context& context, Tensor2D qkv, const AttentionMetadata& metadata, const KvLayer& cache, float scale,
            Tensor2D out, int window, const float* sinks, bool skips_first_key, const int32_t* window_ends)
      : context_(context),
        queries_(qkv),
        metadata_(metadata),
        cache_(cache),
        scale_(scale),
        out_(out),
        window_(window),
        sinks_(sinks),
        skips_first_key_(skips_first_key),
        window_ends_(window_ends ? window_ends : metadata.positions),
        queries_per_kv_(out.width / cache.head_dim / cache.num_kv_heads) {}

  void run() {
    make_groups();
    const int64_t num_split_states = make_tasks();
    const int64_t num_split_floats = num_split_states * cache_.head_dim;
    const bool is_int8 = cache_.dtype == Dtype::int8;
    split_accs_ = context_.scratch(num_split_floats + (is_int8 ? out_.num_rows * out_.width : 0));
    split_states_.resize(num_split_states);
    if (is_int8) transform_queries({split_accs_ + num_split_floats, out_.num_rows, out_.width});
    context_.pool.parallel_for_contiguous(tasks_.size(), [&](int64_t index) { run_task(tasks_[index]); });
  }

 private:
  struct Group {
    int kv_head;
    int first_query;
    int num_queries;
    int kv_start;  // of its first query
    int kv_end;    // of its last query
    const int32_t* pages;
    int64_t first_split_state = -1;  // of [num_chunks][num_queries] in `split_states_`, if the group is split
    int num_finished_chunks = 0;

    int first_chunk() const { return kv_start / kKvChunk; }
    int end_chunk() const { return ceil_div(kv_end, kKvChunk); }
    int num_chunks() const { return end_chunk() - first_chunk(); }
    int first_page(int chunk) const { return std::max(kv_start / kPageSize, chunk * kChunkPages); }
    int end_page(int chunk) const { return std::min<int>(ceil_div(kv_end, kPageSize), (chunk + 1) * kChunkPages); }
    // Reading a key takes about as long as computing with it for three queries.
    int64_t cost() const { return int64_t{kv_end - kv_start} * (num_queries + 3); }
  };

  struct Task {
    Group* group;
    int first_chunk;
    int end_chunk;
  };

  // Walks the runs in the order of their use, from a task on through the later ones, which its thread is likely to run.
  class RunCursor {
   public:
    RunCursor(const Attention& attention, const Task& task)
        : cache_(attention.cache_),
          group_(task.group),
          end_group_(attention.groups_.data() + attention.groups_.size()),
          chunk_(task.first_chunk) {}

    // Passes up to `count` runs, and returns how many there were. `runs` receives them, unless it is null.
    int advance(int count, const char** runs) {
      int num_passed = 0;
      while (num_passed < count && group_ != end_group_) {
        const int first_page = group_->first_page(chunk_);
        const int num_pages = group_->end_page(chunk_) - first_page;
        const int num_taken = std::min(count - num_passed, 2 * num_pages - index_);
        for (int i = 0; runs && i < num_taken; ++i) {
          const bool is_value = index_ + i >= num_pages;
          const int32_t page = group_->pages[first_page + index_ + i - is_value * num_pages];
          runs[num_passed + i] = cache_.run(page, 2 * group_->kv_head + is_value);
        }
        num_passed += num_taken;
        index_ += num_taken;
        if (index_ == 2 * num_pages) next_chunk();
      }
      return num_passed;
    }

   private:
    void next_chunk() {
      index_ = 0;
      if (++chunk_ == group_->end_chunk() && ++group_ != end_group_) chunk_ = group_->first_chunk();
    }

    const KvLayer cache_;
    const Group* group_;
    const Group* end_group_;
    int chunk_;
    int index_ = 0;  // among the chunk's runs of keys, and then of values
  };

  int row_of(int query) const { return query / queries_per_kv_; }
  int head_of(const Group& group, int query) const { return group.kv_head * queries_per_kv_ + query % queries_per_kv_; }
  int kv_end_of(int query) const { return metadata_.positions[row_of(query)] + 1; }

  int kv_start_of(int query) const {
    return std::max(window_ends_[row_of(query)] + 1 - window_, skips_first_key_ && kv_end_of(query) > 1 ? 1 : 0);
  }

  // A group reads the pages from its first row's window on, so no later row's may start earlier.
  void check_window_ends(const Span& span) const {
    for (int64_t row = span.begin; row < span.end; ++row) {
      const int32_t least = row == span.begin ? -1 : window_ends_[row - 1];
      if (window_ends_[row] < least || window_ends_[row] > metadata_.positions[row]) {
        throw std::out_of_range("a window ends after its row, or before that of an earlier row");
      }
    }
  }

  float* head_in(Tensor2D tensor, const Group& group, int query) const {
    return tensor[row_of(query)] + head_of(group, query) * cache_.head_dim;
  }

  void make_groups() {
    for (const Span& span : find_spans(metadata_, out_.num_rows, cache_)) {
      check_window_ends(span);
      const int32_t* pages = metadata_.pages_of_row(span.begin);
      const int end = span.end * queries_per_kv_;
      for (int kv_head = 0; kv_head < cache_.num_kv_heads; ++kv_head) {
        for (int first = span.begin * queries_per_kv_; first < end; first += kMaxGroupQueries) {
          const int count = std::min(kMaxGroupQueries, end - first);
          groups_.push_back({kv_head, first, count, kv_start_of(first), kv_end_of(first + count - 1), pages});
        }
      }
    }
  }

  // Returns the number of states that the split groups need.
  int64_t make_tasks() {
    int64_t total_cost = 0;
    for (const Group& group : groups_) {
      total_cost += group.cost();
    }
    const int num_threads = context_.pool.num_threads();
    const int64_t max_task_cost = num_threads == 1 ? total_cost : total_cost / (num_threads * kMinTasksPerThread);

    int64_t num_split_states = 0;
    for (Group& group : groups_) {
      const int64_t num_states = group.num_chunks() * group.num_queries;
      const bool fits = (num_split_states + num_states) * cache_.head_dim <= kMaxSplitFloats;
      if (group.cost() <= max_task_cost || group.num_chunks() == 1 || !fits) {
        tasks_.push_back({&group, group.first_chunk(), group.end_chunk()});
        continue;
      }
      group.first_split_state = num_split_states;
      num_split_states += num_states;
      for (int chunk = group.first_chunk(); chunk < group.end_chunk(); ++chunk) {
        tasks_.push_back({&group, chunk, chunk + 1});
      }
    }
    return num_split_states;
  }

  // An int8 cache holds transformed keys. Transforming the queries too multiplies each score by the transform's size.
  void transform_queries(Tensor2D transformed) {
    context_.pool.parallel_for(out_.num_rows, /*grain_size=*/2, [&](int64_t row, int) {
      std::copy_n(queries_[row], transformed.width, transformed[row]);
      for (int64_t offset = 0; offset < transformed.width; offset += cache_.head_dim) {
        hadamard_transform(transformed[row] + offset, cache_.head_dim);
      }
    });
    queries_ = transformed;
    scale_ /= hadamard_size(cache_.head_dim);
  }

  void run_task(const Task& task) {
    Group& group = *task.group;
    RunCursor ahead(*this, task);
    ahead.advance(kPrefetchRuns, nullptr);
    if (group.first_split_state >= 0) {
      attend(group, task.first_chunk, start_split(group, task.first_chunk), ahead);
      if (++std::atomic_ref(group.num_finished_chunks) < group.num_chunks()) return;
    }

    SoftmaxState states[kMaxGroupQueries];
    for (int q = 0; q < group.num_queries; ++q) {
      states[q] = empty_state(head_in(out_, group, group.first_query + q));
    }
    for (int chunk = group.first_chunk(); chunk < group.end_chunk(); ++chunk) {
      if (group.first_split_state >= 0) {
        merge_split(group, chunk, states);
      } else {
        attend(group, chunk, states, ahead);
      }
    }
    for (int q = 0; q < group.num_queries; ++q) {
      normalize(states[q], head_of(group, group.first_query + q));
    }
  }

  SoftmaxState empty_state(float* acc) const {
    std::fill_n(acc, cache_.head_dim, 0.0f);
    return {.acc = acc};
  }

  int64_t split_index(const Group& group, int chunk) const {
    return group.first_split_state + (chunk - group.first_chunk()) * group.num_queries;
  }

  SoftmaxState* start_split(const Group& group, int chunk) {
    const int64_t first = split_index(group, chunk);
    for (int64_t index = first; index < first + group.num_queries; ++index) {
      split_states_[index] = empty_state(split_accs_ + index * cache_.head_dim);
    }
    return &split_states_[first];
  }

  // The group's queries that attend to some of the chunk, as [first, end) counted from its first query.
  std::pair<int, int> queries_in_chunk(const Group& group, int chunk) const {
    int first = 0;
    int end = group.num_queries;
    while (kv_end_of(group.first_query + first) <= chunk * kKvChunk) ++first;
    while (kv_start_of(group.first_query + end - 1) >= (chunk + 1) * kKvChunk) --end;
    return {first, end};
  }

  // Merges one chunk into the states of the group's queries.
  void attend(const Group& group, int chunk, SoftmaxState* states, RunCursor& ahead) const {
    AttentionTile tile;
    tile.dtype = cache_.dtype;
    tile.has_scales = cache_.dtype == Dtype::int8;
    tile.prefetch_run_bytes = cache_.run_bytes() - kv_scale_bytes(cache_.dtype);
    tile.head_dim = cache_.head_dim;
    tile.scale = scale_;
    const int first_page = group.first_page(chunk);
    const int end_page = group.end_page(chunk);
    for (int page = first_page; page < end_page; ++page) {
      tile.keys[page % kChunkPages] = cache_.keys(group.pages[page], group.kv_head);
      tile.values[page % kChunkPages] = cache_.values(group.pages[page], group.kv_head);
    }
    const char* prefetch_runs[2 * kChunkPages];
    const int num_prefetch_runs = ahead.advance(2 * (end_page - first_page), prefetch_runs);

    const auto [first, end] = queries_in_chunk(group, chunk);
    const int num_tiles = ceil_div(end - first, kMaxTileQueries);
    const bool is_slow_to_load = cache_.dtype == Dtype::float16 || cache_.dtype == Dtype::int8;
    if (is_slow_to_load && num_tiles >= kMinTilesToWiden && cache_.head_dim <= kMaxHeadDimToWiden) {
      widen(tile, first_page % kChunkPages, end_page - first_page);
    }

    // The tiles take equal shares of the queries and of the prefetches.
    for (int index = 0; index < num_tiles; ++index) {
      const int tile_first = first + index * (end - first) / num_tiles;
      tile.num_queries = first + (index + 1) * (end - first) / num_tiles - tile_first;
      tile.states = states + tile_first;
      for (int q = 0; q < tile.num_queries; ++q) {
        const int query = group.first_query + tile_first + q;
        tile.query[q] = head_in(queries_, group, query);
        tile.kv_start[q] = std::max(kv_start_of(query) - chunk * kKvChunk, 0);
        tile.kv_end[q] = std::min(kv_end_of(query) - chunk * kKvChunk, kKvChunk);
      }
      const int first_run = index * num_prefetch_runs / num_tiles;
      tile.prefetch_runs = prefetch_runs + first_run;
      tile.num_prefetch_runs = (index + 1) * num_prefetch_runs / num_tiles - first_run;
      context_.isa.attention_tile(tile);
    }
  }

  // Points the tile at a float32 copy of its runs, which is exact.
  void widen(AttentionTile& tile, int first_page, int num_pages) const {
    struct alignas(64) Buffer {
      float floats[2 * kChunkPages * kPageSize * (1 + kMaxHeadDimToWiden)];
    };
    thread_local const auto buffer = std::make_unique<Buffer>();
    const int64_t num_elements = kPageSize * round_up(cache_.head_dim, kHeadAlign);
    float* copy = buffer->floats + kPageSize;  // past the first run's scales
    for (const char** runs : {tile.keys, tile.values}) {
      for (int page = first_page; page < first_page + num_pages; ++page, copy += kPageSize + num_elements) {
        context_.isa.widen_kv_run(cache_.dtype, runs[page], num_elements, copy);
        runs[page] = reinterpret_cast<const char*>(copy);
      }
    }
    tile.dtype = Dtype::float32;
  }

  void merge_split(const Group& group, int chunk, SoftmaxState* states) const {
    const auto [first, end] = queries_in_chunk(group, chunk);
    for (int q = first; q < end; ++q) {
      const SoftmaxState& split = split_states_[split_index(group, chunk) + q];
      const Rescale rescale = merge_softmax(states[q], split.row_max, split.row_sum);
      for (int64_t d = 0; d < cache_.head_dim; ++d) {
        states[q].acc[d] = states[q].acc[d] * rescale.old_factor + split.acc[d] * rescale.new_factor;
      }
    }
  }

  // Leaves the result in the accumulator. A sink is one more key, whose value is zero.
  void normalize(SoftmaxState state, int head) const {
    const float rescale = sinks_ ? merge_softmax(state, sinks_[head], 1).old_factor : 1;
    const float factor = rescale / state.row_sum;
    for (int64_t d = 0; d < cache_.head_dim; ++d) {
      state.acc[d] *= factor;
    }
  }

  Context& context_;
  Tensor2D queries_;  // each row starts with its query heads
  const AttentionMetadata& metadata_;
  const KvLayer cache_;
  float scale_;
  const Tensor2D out_;
  const int window_;
  const float* const sinks_;
  const bool skips_first_key_;
  const int32_t* const window_ends_;  // [num_rows]
  const int queries_per_kv_;
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
  std::vector<SoftmaxState> split_states_;
  float* split_accs_ = nullptr;  // [split_states_.size()][head_dim]
};

}  // namespace

void attention(Context& context, Tensor2D qkv, const AttentionMetadata& metadata, const KvLayer& cache, float scale,
               Tensor2D out, int window, const float* sinks, bool skips_first_key, const int32_t* window_ends) {
  Attention(context, qkv, metadata, cache, scale, out, window, sinks, skips_first_key, window_ends).run();
}

}  // namespace freetoken
