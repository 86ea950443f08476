// Which of the compiled SIMD paths this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace anyzero {

// The best comes first.
inline std::vector<const Kernels*> usable_paths() {
  std::vector<const Kernels*> paths;
#ifdef ANYZERO_X86_PATHS
  // Every processor with AVX2 also has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2");
  if (avx2 && __builtin_cpu_supports("avx512f")) paths.push_back(&avx512_kernels);
  if (avx2) paths.push_back(&avx2_kernels);
#endif
  paths.push_back(&portable_kernels);
  return paths;
}

}  // namespace anyzero
