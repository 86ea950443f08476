// The inner loop of the step on narrow state, compiled once for each SIMD path.
#pragma once

#include "shared/narrow_call.h"

namespace anyzero {

struct NarrowKernels {
  // Single-threaded, on the elements [begin, end) of one segment. With records, `begin` starts a
  // block. Element i gets the noise of position `noise_offset` + i.
  void (*step)(const NarrowCall&, const AnyRule&, uint32_t noise_offset, size_t begin, size_t end);
};

extern const NarrowKernels portable_narrow, avx2_narrow, avx512_narrow;

}  // namespace anyzero
