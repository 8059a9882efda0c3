// Run-time detection of the instruction sets.
#include "isa.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace freetoken {

// Each is defined by one compilation of simd/isa_table.cpp. See `add_isa` in CMakeLists.txt.
extern const Isa portable, avx2, avx512, avx512_bf16, neon_dot;

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> supported;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
      supported.push_back(&avx512_bf16);
    }
    supported.push_back(&avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back(&avx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&neon_dot);
#elif defined(__aarch64__) && defined(__APPLE__)
  supported.push_back(&neon_dot);  // every Apple processor for a Mac has the instructions
#endif
  supported.push_back(&portable);
  return supported;
}

}  // namespace freetoken
