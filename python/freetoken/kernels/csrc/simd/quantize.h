// Quantizing floating-point weights. quantize_reference.py is the same computation in torch, and explains it.
#pragma once

#include "vec.h"

namespace freetoken {
namespace {

inline Vec clamp(Vec x, float low, float high) {
  x = x > low ? x : broadcast(low);
  return x < high ? x : broadcast(high);
}

inline Vec round_to_integer(Vec x) { return x + kRoundingBias - kRoundingBias; }

template <class V>
V inverse_or_zero(V scale) {
  return scale * scale > 0 ? 1 / scale : V{};
}

// Stores scale number `index`, and returns it as it was rounded.
inline float store_scale(ScaleType type, float scale, uint8_t* scales, int64_t index) {
  return dispatch_dtype(type == ScaleType::bfloat16 ? Dtype::bfloat16 : Dtype::float16, [&]<class T>() {
    T& stored = reinterpret_cast<T*>(scales)[index];
    from_float(scale, stored);
    return to_float(stored);
  });
}

// The one with the largest magnitude, with its sign. Of two, the negative one.
template <int Size>
float largest_of(const float* values) {
  // Floats of one sign are ordered as their bits are, and the compiler vectorizes a maximum of integers.
  int32_t positive_bits = 0;
  uint32_t negative_bits = 0x80000000;
  NO_UNROLL
  for (int i = 0; i < Size; ++i) {
    const auto bits = std::bit_cast<int32_t>(values[i]);
    positive_bits = bits > positive_bits ? bits : positive_bits;
    negative_bits = uint32_t(bits) > negative_bits ? bits : negative_bits;
  }
  const float positive = std::bit_cast<float>(positive_bits);
  const float negative = std::bit_cast<float>(negative_bits);
  return positive > -negative ? positive : negative;
}

// One block of a format without offsets.
template <int BlockSize, int GroupSize>
void round_block(const WeightFormat& format, const float* weights, int64_t block, const QuantizedRows& out) {
  constexpr int kNumGroups = BlockSize / GroupSize;
  const float zero_point = 1 << (format.bits - 1);
  float scales[kNumGroups];
  for (int group = 0; group < kNumGroups; ++group) {
    scales[group] = largest_of<GroupSize>(weights + group * GroupSize) / -zero_point;
  }
  if constexpr (kNumGroups == 1) {
    scales[0] = store_scale(format.scale_type, scales[0], out.scales, block);
  } else {
    const float scale = store_scale(format.scale_type, largest_of<kNumGroups>(scales) / -128, out.scales, block);
    for (int group = 0; group < kNumGroups; ++group) {
      const float group_scale =
          round_to_integer(clamp(broadcast(scales[group] * inverse_or_zero(scale)), -128, 127))[0];
      out.group_scales[block * kNumGroups + group] = static_cast<int8_t>(group_scale);
      scales[group] = group_scale * scale;
    }
  }

  uint32_t codes[BlockSize];
  for (int group = 0; group < kNumGroups; ++group) {
    const float inverse_scale = inverse_or_zero(scales[group]);
    for (int k = group * GroupSize; k < (group + 1) * GroupSize; k += kLanes) {
      const Vec scaled = clamp(load(weights + k) * inverse_scale, -zero_point, zero_point - 1);
      store(codes + k, scaled + (kRoundingBias + zero_point));
    }
  }
  uint8_t* __restrict stored_codes = out.codes + block * BlockSize;
  NO_UNROLL
  for (int k = 0; k < BlockSize; ++k) {
    stored_codes[k] = codes[k];
  }
}

// The search for the scale and offset of kLanes groups, one in each lane.
class GroupSearch {
 public:
  struct Fit {
    Vec scale;
    Vec offset;
    Vec error;  // the weighted squared error, less a constant

    void keep_better(const Fit& other) {
      const auto is_better = other.error < error;
      scale = is_better ? other.scale : scale;
      offset = is_better ? other.offset : offset;
      error = is_better ? other.error : error;
    }
  };

  // `weights` is [kLanes][kBlockK].
  void set_weights(const float* weights, float max_code) {
    max_code_ = max_code;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int k = 0; k < kBlockK; ++k) {
        weights_[k][lane] = weights[lane * kBlockK + k];
      }
    }
    Vec mean_magnitude = {};
    low_ = Vec{};
    high_ = weights_[0];
    for (Vec weight : weights_) {
      mean_magnitude += magnitude(weight) * (1.0f / kBlockK);
      low_ = weight < low_ ? weight : low_;
      high_ = weight > high_ ? weight : high_;
    }
    total_importance_ = total_weight_ = Vec{};
    for (int k = 0; k < kBlockK; ++k) {
      importance_[k] = (mean_magnitude + magnitude(weights_[k])) * inverse_or_zero(mean_magnitude);
      total_importance_ += importance_[k];
      total_weight_ += importance_[k] * weights_[k];
    }
  }

  Fit best_fit() const {
    Fit best = {(high_ - low_) / max_code_, low_, broadcast(__builtin_huge_valf())};
    constexpr float kRangeShift = 0.3;
    for (int corner = 0; corner < 4; ++corner) {
      const float low_shift = corner / 2 ? kRangeShift : -kRangeShift;
      const float high_shift = corner % 2 ? kRangeShift : -kRangeShift;
      const Vec scale = (high_ - low_) / (max_code_ + low_shift + high_shift);
      best.keep_better(least_squares(sums_for(scale, low_ + scale * low_shift)));
    }
    return best;
  }

  Vec error_for(Vec scale, Vec offset) const { return error(sums_for(scale, offset), scale, offset); }

  // `codes` is [kLanes][kBlockK].
  void store_codes(Vec scale, Vec offset, uint8_t* codes) const {
    const Vec inverse_scale = inverse_or_zero(scale);
    for (int quad = 0; quad < kQuadsPerStripe; ++quad) {
      VecU32 words = {};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const Vec code = clamp((weights_[4 * quad + i] - offset) * inverse_scale, 0, max_code_);
        words |= (VecU32(code + kRoundingBias) & 0xff) << (8 * i);
      }
      UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        store(codes + lane * kBlockK + 4 * quad, words[lane]);
      }
    }
  }

 private:
  // Over a group, each term times its importance.
  struct Sums {
    Vec code;
    Vec code_squared;
    Vec code_times_weight;
  };

  static Vec magnitude(Vec x) { return Vec(VecU32(x) & 0x7fffffff); }

  Sums sums_for(Vec scale, Vec offset) const {
    const Vec inverse_scale = inverse_or_zero(scale);
    const Vec shift = -offset * inverse_scale;
    Sums sums = {};
#pragma GCC unroll 4
    for (int k = 0; k < kBlockK; ++k) {
      const Vec code = round_to_integer(clamp(fmadd(weights_[k], inverse_scale, shift), 0, max_code_));
      const Vec term = code * importance_[k];
      sums.code += term;
      sums.code_squared = fmadd(term, code, sums.code_squared);
      sums.code_times_weight = fmadd(term, weights_[k], sums.code_times_weight);
    }
    return sums;
  }

  Vec error(const Sums& sums, Vec scale, Vec offset) const {
    return scale * (scale * sums.code_squared + 2 * (offset * sums.code - sums.code_times_weight)) +
           offset * (offset * total_importance_ - 2 * total_weight_);
  }

  Fit least_squares(const Sums& sums) const {
    const Vec determinant = total_importance_ * sums.code_squared - sums.code * sums.code;
    Vec offset =
        (sums.code_squared * total_weight_ - sums.code * sums.code_times_weight) * inverse_or_zero(determinant);
    offset = sums.code_squared > 0 ? offset : total_weight_ * inverse_or_zero(total_importance_);
    offset = offset < 0 ? offset : Vec{};
    const Vec scale = (sums.code_times_weight - offset * sums.code) * inverse_or_zero(sums.code_squared);
    const Vec positive_scale = scale > 0 ? scale : Vec{};
    return {positive_scale, offset, error(sums, positive_scale, offset)};
  }

  Vec weights_[kBlockK];
  Vec importance_[kBlockK];
  Vec low_;
  Vec high_;
  Vec total_importance_;
  Vec total_weight_;
  float max_code_;
};

// Weights are quantized this many at a time, which is whole blocks, and whole vectors of groups.
constexpr int kQuantizeBatchSize = 2 * kSuperblockSize;

// A batch of a format with 6-bit group scales and offsets. Only its first `num_blocks` are stored.
void search_blocks(const WeightFormat& format, const float* weights, int64_t first_block, int num_blocks,
                   const QuantizedRows& out) {
  constexpr int kNumGroups = kQuantizeBatchSize / kBlockK;
  constexpr int kGroupsPerBlock = kSuperblockSize / kBlockK;
  constexpr float kMaxGroupScale = 63;
  GroupSearch searches[kNumGroups / kLanes];
  float ideal[2][kNumGroups];       // each group's scale, and its offset
  float steps[2][kNumGroups] = {};  // its block's
  for (int group = 0; group < kNumGroups; group += kLanes) {
    searches[group / kLanes].set_weights(weights + group * kBlockK, (1 << format.bits) - 1);
    const GroupSearch::Fit fit = searches[group / kLanes].best_fit();
    store(ideal[0] + group, fit.scale);
    store(ideal[1] + group, fit.offset);
  }
  for (int part = 0; part < 2; ++part) {
    for (int block = 0; block < num_blocks; ++block) {
      const float step = largest_of<kGroupsPerBlock>(ideal[part] + block * kGroupsPerBlock) / kMaxGroupScale;
      const float stored = store_scale(format.scale_type, step, part ? out.offsets : out.scales, first_block + block);
      for (int group = 0; group < kGroupsPerBlock; ++group) {
        steps[part][block * kGroupsPerBlock + group] = stored;
      }
    }
  }

  uint8_t codes[kQuantizeBatchSize];
  for (int group = 0; group < kNumGroups; group += kLanes) {
    const GroupSearch& search = searches[group / kLanes];
    const Vec scale_step = load(steps[0] + group);
    const Vec offset_step = load(steps[1] + group);
    const auto round_down = [](Vec x) { return round_to_integer(x - 0.5f); };
    const Vec low_scale = round_down(load(ideal[0] + group) * inverse_or_zero(scale_step));
    const Vec low_offset = round_down(load(ideal[1] + group) * inverse_or_zero(offset_step));
    GroupSearch::Fit best = {Vec{}, Vec{}, broadcast(__builtin_huge_valf())};  // in steps
    for (int corner = 0; corner < 4; ++corner) {
      const Vec scale = clamp(low_scale + float(corner / 2), 0, kMaxGroupScale);
      const Vec offset = clamp(low_offset + float(corner % 2), 0, kMaxGroupScale);
      best.keep_better({scale, offset, search.error_for(scale * scale_step, offset * offset_step)});
    }
    search.store_codes(best.scale * scale_step, best.offset * offset_step, codes + group * kBlockK);
    for (int lane = 0; lane < min(kLanes, num_blocks * kGroupsPerBlock - group); ++lane) {
      out.group_scales[first_block * kGroupsPerBlock + group + lane] = best.scale[lane];
      out.group_offsets[first_block * kGroupsPerBlock + group + lane] = best.offset[lane];
    }
  }
  std::memcpy(out.codes + first_block * kSuperblockSize, codes, num_blocks * kSuperblockSize);
}

// `count` is a multiple of the format's block size, so where rows end does not matter.
void quantize(const WeightFormat& format, Dtype dtype, const void* weights, int64_t count, const QuantizedRows& out) {
  for (int64_t start = 0; start < count; start += kQuantizeBatchSize) {
    const int size = min(kQuantizeBatchSize, count - start);
    float batch[kQuantizeBatchSize];
    dispatch_dtype(dtype, [&]<class T>() {
      for (int k = 0; k < kQuantizeBatchSize; k += kLanes) {
        store(batch + k, k < size ? load(static_cast<const T*>(weights) + start + k) : Vec{});
      }
    });
    const int64_t first_block = start / format.block_size;
    const int num_blocks = size / format.block_size;
    if (format.group_scales == GroupScaleKind::uint6) {
      search_blocks(format, batch, first_block, num_blocks, out);
      continue;
    }
    const auto round = format.group_scales == GroupScaleKind::none ? round_block<kBlockK, kBlockK>
                                                                   : round_block<kSuperblockSize, kMinGroupSize>;
    for (int block = 0; block < num_blocks; ++block) {
      round(format, batch + block * format.block_size, first_block + block, out);
    }
  }
}

}  // namespace
}  // namespace freetoken
