// The random bits behind the sampler's Gumbel noise. They must match `gumbel_noise` in reference.py.
#pragma once

#include <cstdint>

namespace freetoken {

// The finalizer of MurmurHash3: a bijection in which every input bit affects every output bit.
static constexpr uint32_t fmix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// The smaller they are, the higher the token's noise.
static constexpr uint32_t random_bits(uint64_t noise_key, uint32_t token) {
  const uint32_t key_low = noise_key;
  const uint32_t key_high = noise_key >> 32;
  return fmix32(fmix32(token ^ key_low) + key_high);
}

}  // namespace freetoken
