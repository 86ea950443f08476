// What the Python module calls. The CUDA and SYCL backends each define these over `launch.h`.
#pragma once

#include <cstdint>
#include <vector>

#include "codec_call.h"
#include "narrow_call.h"
#include "step_call.h"

namespace anyzero {

// A `cudaStream_t`, or the address of an in-order `sycl::queue`.
using StreamHandle = uintptr_t;

constexpr int kMostNormBlocks = 1024;
constexpr int kNormWorkspaceFloats = 2 * kMostNormBlocks;

struct NormCall {
  const void* values;
  Dtype dtype;
  int64_t length;
  float* workspace;
  float* totals;
};

// These only queue work. They throw a std::exception if the device refuses it.
void step(StreamHandle, const StepCall&, const std::vector<AnyRule>& groups);
void narrow_step(StreamHandle, const NarrowCall&, const std::vector<AnyRule>& groups);
void norm(StreamHandle, const NormCall&);
void encode(StreamHandle, const CodecCall&, Rounding);
void decode(StreamHandle, const CodecCall&, Decoding);

}  // namespace anyzero
