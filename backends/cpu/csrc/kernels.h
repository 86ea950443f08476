// The single-threaded inner loops, compiled once for each SIMD path.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shared/step_call.h"

namespace anyzero {

static inline size_t size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Norm {
  double squares = 0;
  bool finite = true;

  void operator+=(const Norm& other) {
    squares += other.squares;
    finite &= other.finite;
  }
};

struct CodecKernels;
struct NarrowKernels;

// Each works on the elements [begin, end), and gives an element the same result in any range.
struct Kernels {
  const char* name;
  void (*step)(const StepCall&, const AnyRule&, size_t begin, size_t end);
  Norm (*norm)(const void* values, Dtype, size_t begin, size_t end);
  // Adds in fp32, in the order of `sources`. `output` may be one of them.
  void (*sum)(void* output, const void* const* sources, int source_count, Dtype, size_t count);
  void (*multiply)(void* output, const void* values, float factor, Dtype, size_t count);
  const CodecKernels* codec;
  const NarrowKernels* narrow;
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace anyzero
