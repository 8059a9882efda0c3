// The gated delta rule's microkernel. For each token, with a state S of [key_dim][value_dim]:
//
//   S = decay * S;   S += key (beta * (value - key^T S));   out = query^T S
//
// The columns of S are independent, so vector lanes span them, and every sum runs over the key dimension in order. A
// block of columns takes all the tokens before the next block starts, and stays in the L1 cache meanwhile.
#pragma once

#include "vec.h"

namespace freetoken {
namespace {

constexpr int kDeltaRuleVectors = 4;
constexpr int kDeltaRuleColumns = kDeltaRuleVectors * kLanes;
static_assert(kDeltaRuleColumns <= kMaxDeltaRuleColumns);

using ColumnBlock = Vec[kDeltaRuleVectors];

// Takes one token into `state`, which is [key_dim][kDeltaRuleColumns]. `recalled` is `key^T S` for this token, and
// becomes that for the next one, so that a token takes one sweep of the state. After the last token it means nothing.
template <bool HasOutput>
[[gnu::always_inline]] inline void delta_rule_token(const DeltaRuleTile& tile, int64_t token, int64_t first_column,
                                                    float* state, ColumnBlock& recalled) {
  const int64_t offset = token * tile.token_stride;
  const int64_t num_columns = tile.value_dim - first_column;
  const float* key = tile.key + offset;
  const float* next_key = token + 1 < tile.num_tokens ? key + tile.token_stride : key;
  const float* query = tile.query + offset;
  const Vec decay = broadcast(tile.decay[offset]);

  ColumnBlock delta;
  UNROLL
  for (int v = 0; v < kDeltaRuleVectors; ++v) {
    const Vec value = load_partial(tile.value + offset + first_column + v * kLanes, num_columns - v * kLanes);
    delta[v] = (value - recalled[v] * decay) * tile.beta[offset];
    recalled[v] = Vec{};
  }

  ColumnBlock out = {};
  for (int64_t k = 0; k < tile.key_dim; ++k) {
    const Vec key_element = broadcast(key[k]);
    const Vec next_key_element = broadcast(next_key[k]);
    const Vec query_element = broadcast(query[k]);
    UNROLL
    for (int v = 0; v < kDeltaRuleVectors; ++v) {
      float* address = state + k * kDeltaRuleColumns + v * kLanes;
      const Vec updated = fmadd(key_element, delta[v], load(address) * decay);
      store(address, updated);
      recalled[v] = fmadd(next_key_element, updated, recalled[v]);
      if constexpr (HasOutput) out[v] = fmadd(query_element, updated, out[v]);
    }
  }
  if constexpr (HasOutput) {
    float* out_row = tile.out + (token - tile.first_output_token) * tile.out_stride + first_column;
    UNROLL
    for (int v = 0; v < kDeltaRuleVectors; ++v) {
      store_partial(out_row + v * kLanes, out[v], num_columns - v * kLanes);
    }
  }
}

void delta_rule_tile(const DeltaRuleTile& arguments) {
  const DeltaRuleTile tile = arguments;  // a copy, which the compiler knows that no store can change
  for (int64_t first_column = 0; first_column < tile.value_dim; first_column += kDeltaRuleColumns) {
    const int64_t num_columns = tile.value_dim - first_column;
    const auto for_each_vector = [&](auto body) {
      for (int64_t k = 0; k < tile.key_dim; ++k) {
        UNROLL
        for (int v = 0; v < kDeltaRuleVectors; ++v) {
          const int i = v * kLanes;
          body(k, v, tile.scratch + k * kDeltaRuleColumns + i, k * tile.value_dim + first_column + i, num_columns - i);
        }
      }
    };

    ColumnBlock recalled = {};
    for_each_vector([&](int64_t k, int v, float* block, int64_t index, int64_t count) {
      const Vec initial = tile.initial_state ? load_partial(tile.initial_state + index, count) : Vec{};
      store(block, initial);
      recalled[v] = fmadd(broadcast(tile.key[k]), initial, recalled[v]);
    });
    for (int64_t token = 0; token < tile.num_tokens; ++token) {
      if (token < tile.first_output_token) {
        delta_rule_token<false>(tile, token, first_column, tile.scratch, recalled);
      } else {
        delta_rule_token<true>(tile, token, first_column, tile.scratch, recalled);
      }
      for (const DeltaRuleTile::Store& target : tile.stores) {
        if (target.after_num_tokens != token + 1) continue;
        for_each_vector([&](int64_t, int, const float* block, int64_t index, int64_t count) {
          store_partial(target.state + index, load(block), count);
        });
      }
    }
  }
}

}  // namespace
}  // namespace freetoken
