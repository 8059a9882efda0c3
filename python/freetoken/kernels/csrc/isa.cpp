#include "isa.h"

namespace freetoken {

extern const Isa portable, avx2, avx512, avx512_bf16;

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_bf16);
    found.push_back(&avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#endif
  found.push_back(&portable);
  return found;
}

}  // namespace freetoken
