// Gated DeltaNet's convolution, gates and bookkeeping. The recurrence is in simd/delta_rule_tile.h.
//
// A token goes through the same code whether its inputs come from the batch or from the ring, so its bits do not depend
// on the step in which the state takes it in.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "kernels.h"

namespace freetoken {
namespace {

constexpr float kL2NormEps = 1e-6f;

// One sequence's part of a pass. The state takes in the tokens at positions [state_position, end).
struct Run {
  StateSpan span;
  int64_t first_row;
  int64_t state_position;
  int64_t start;  // the position of `first_row`; earlier inputs are in the ring
  int64_t end;
  int64_t first_token;  // the index of the token at `state_position`, among the tokens of all runs

  int64_t commit_position() const {
    return std::max(state_position, start + std::min<int64_t>(span.num_committed_rows, end - start));
  }

  int64_t num_tokens() const { return std::max<int64_t>(end - state_position, 0); }
  bool has_snapshot() const { return state_position < span.snapshot_position && span.snapshot_position <= end; }

  const float* inputs_at(int64_t position, Tensor2D inputs, const DeltaNetLayer& layer) const {
    return position < start ? layer.ring_entry(span.slot, position) : inputs[first_row + position - start];
  }
};

// Throws if any index is out of bounds.
std::vector<Run> find_runs(const AttentionMetadata& metadata, int64_t num_rows, std::span<const StateSpan> state_table,
                           const DeltaNetLayer& layer) {
  const auto is_slot = [&](int32_t slot) { return slot >= 0 && slot < layer.num_slots; };
  std::vector<Run> runs;
  int64_t num_tokens = 0;
  for (int64_t row = 0, end_row = 0; row < num_rows; row = end_row) {
    const int32_t sequence = metadata.sequences[row];
    while (end_row < num_rows && metadata.sequences[end_row] == sequence) ++end_row;
    if (sequence < 0 || sequence >= std::ssize(state_table)) throw std::out_of_range("a row has no state");
    const StateSpan span = state_table[sequence];
    if (!is_slot(span.slot) || !is_slot(span.snapshot_slot)) throw std::out_of_range("a slot lies outside the cache");

    const int64_t start = metadata.positions[row];
    const int64_t state_position = start == 0 ? 0 : layer.positions[span.slot];
    if (start < 0 || state_position < 0 || start - state_position + kConvSize - 1 > kRingSize) {
      throw std::out_of_range("a state is too far behind its rows");
    }
    runs.push_back({span, row, state_position, start, start + end_row - row, num_tokens});
    num_tokens += runs.back().num_tokens();
  }
  return runs;
}

// Turns a token's inputs into what the recurrence reads. The layout stays, with beta for `b` and the decay for `a`.
class TokenPreparer {
 public:
  TokenPreparer(const Isa& isa, const DeltaNetLayer& layer)
      : isa_(isa),
        layer_(layer),
        ones_(layer.conv_width(), 1),
        // An L2 norm is an RMS norm divided by sqrt(key_dim). A query is divided by that once more.
        query_weights_(layer.key_dim, 1.0f / layer.key_dim),
        key_weights_(layer.key_dim, 1 / std::sqrt(float(layer.key_dim))) {}

  void prepare(const Run& run, int64_t position, Tensor2D inputs, float* __restrict out) const {
    const int64_t conv_width = layer_.conv_width();
    std::fill_n(out, conv_width, 0.0f);
    for (int64_t tap = std::max<int64_t>(kConvSize - 1 - position, 0); tap < kConvSize; ++tap) {
      const float* x = run.inputs_at(position + 1 - kConvSize + tap, inputs, layer_);
      const float* weights = layer_.conv + tap * conv_width;
      for (int64_t i = 0; i < conv_width; ++i) {
        out[i] += x[i] * weights[i];
      }
    }
    isa_.glu(out, ones_.data(), out, conv_width, Activation{});

    for (int64_t head = 0; head < 2 * layer_.num_key_heads; ++head) {
      float* x = out + head * layer_.key_dim;
      const float* weights = head < layer_.num_key_heads ? query_weights_.data() : key_weights_.data();
      isa_.rms_norm(x, weights, kL2NormEps / layer_.key_dim, x, layer_.key_dim, /*accumulate=*/false);
    }

    const float* b = run.inputs_at(position, inputs, layer_) + conv_width;
    const float* a = b + layer_.num_value_heads;
    for (int64_t head = 0; head < layer_.num_value_heads; ++head) {
      const float x = a[head] + layer_.dt_bias[head];
      const float softplus = x > 20 ? x : std::log1p(std::exp(x));
      out[conv_width + head] = 1 / (1 + std::exp(-b[head]));
      out[conv_width + layer_.num_value_heads + head] = std::exp(-layer_.decay_rates[head] * softplus);
    }
  }

 private:
  const Isa& isa_;
  const DeltaNetLayer& layer_;
  std::vector<float> ones_;
  std::vector<float> query_weights_;
  std::vector<float> key_weights_;
};

DeltaRuleTile make_tile(const Run& run, int64_t head, Tensor2D tokens, const DeltaNetLayer& layer, Tensor2D out) {
  const float* token = tokens[run.first_token];
  const int64_t key_head = head / (layer.num_value_heads / layer.num_key_heads);
  const int64_t first_output = std::max(run.start, run.state_position);
  return {
      .key_dim = layer.key_dim,
      .value_dim = layer.value_dim,
      .num_tokens = run.num_tokens(),
      .query = token + key_head * layer.key_dim,
      .key = token + (layer.num_key_heads + key_head) * layer.key_dim,
      .value = token + 2 * layer.num_key_heads * layer.key_dim + head * layer.value_dim,
      .beta = token + layer.conv_width() + head,
      .decay = token + layer.conv_width() + layer.num_value_heads + head,
      .token_stride = tokens.row_stride,
      .initial_state = run.state_position == 0 ? nullptr : layer.state(run.span.slot, head),
      .stores = {{run.commit_position() - run.state_position, layer.state(run.span.slot, head)},
                 {run.span.snapshot_position - run.state_position, layer.state(run.span.snapshot_slot, head)}},
      .first_output_token = first_output - run.state_position,
      .out = out[run.first_row + first_output - run.start] + head * layer.value_dim,
      .out_stride = out.row_stride,
      .scratch = nullptr,
  };
}

// The snapshot comes first, since it may need inputs that the sequence's new ones replace.
void store_inputs(const Run& run, Tensor2D inputs, const DeltaNetLayer& layer) {
  const auto copy = [&](int64_t begin, int64_t end, int64_t slot) {
    for (int64_t position = std::max<int64_t>(begin, 0); position < end; ++position) {
      std::copy_n(run.inputs_at(position, inputs, layer), layer.input_width(), layer.ring_entry(slot, position));
    }
  };
  if (run.has_snapshot()) {
    copy(run.span.snapshot_position + 1 - kConvSize, run.span.snapshot_position, run.span.snapshot_slot);
    layer.positions[run.span.snapshot_slot] = run.span.snapshot_position;
  }
  copy(std::max(run.start, run.end - kRingSize), run.end, run.span.slot);
  layer.positions[run.span.slot] = run.commit_position();
}

}  // namespace

void gated_delta_rule(Context& context, Tensor2D inputs, const DeltaNetLayer& layer, const AttentionMetadata& metadata,
                      std::span<const StateSpan> state_table, Tensor2D out) {
  const std::vector<Run> runs = find_runs(metadata, inputs.num_rows, state_table, layer);
  std::vector<const Run*> run_of_token;
  for (const Run& run : runs) {
    run_of_token.insert(run_of_token.end(), run.num_tokens(), &run);
    const int64_t num_passed_rows = std::clamp<int64_t>(run.state_position - run.start, 0, run.end - run.start);
    std::fill_n(out[run.first_row], num_passed_rows * out.width, 0.0f);
  }

  const int64_t num_tokens = std::ssize(run_of_token);
  const int64_t block_size = layer.key_dim * kMaxDeltaRuleColumns;
  float* blocks = context.scratch(context.pool.num_threads() * block_size + num_tokens * layer.input_width());
  const Tensor2D tokens = {blocks + context.pool.num_threads() * block_size, num_tokens, layer.input_width()};

  const TokenPreparer preparer(context.isa, layer);
  context.pool.parallel_for(num_tokens, /*grain_size=*/1, [&](int64_t token, int) {
    const Run& run = *run_of_token[token];
    preparer.prepare(run, run.state_position + token - run.first_token, inputs, tokens[token]);
  });
  context.pool.parallel_for(runs.size() * layer.num_value_heads, /*grain_size=*/1, [&](int64_t task, int thread) {
    const Run& run = runs[task / layer.num_value_heads];
    if (run.num_tokens() == 0) return;
    DeltaRuleTile tile = make_tile(run, task % layer.num_value_heads, tokens, layer, out);
    tile.scratch = blocks + thread * block_size;
    context.isa.delta_rule_tile(tile);
  });
  context.pool.parallel_for(runs.size(), /*grain_size=*/1,
                            [&](int64_t index, int) { store_inputs(runs[index], inputs, layer); });
}

}  // namespace freetoken
