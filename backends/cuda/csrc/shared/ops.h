// What the Python module calls. The CUDA and SYCL backends each define these over `launch.h`.
#pragma once

#include <cstdint>
#include <vector>

#include "adam_math.h"

namespace anyzero {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

// A `cudaStream_t`, or the address of an in-order `sycl::queue`.
using StreamHandle = uintptr_t;

struct Segment {
  int64_t start, stop, group;
};

// Every pointer is to device memory.
struct AdamCall {
  float *master, *mean, *square;
  const void* gradient;
  Dtype gradient_dtype;
  void* weights;  // null if there is no low-precision copy to write
  Dtype weights_dtype;
  int64_t offset, length;  // the part of the shard that the buffers hold
  const Segment* segments;
  const int32_t* steps;
  int64_t segment_count;
  const float* scale;
  const uint8_t* skip;
};

constexpr int kMostNormBlocks = 1024;
constexpr int kNormWorkspaceFloats = 2 * kMostNormBlocks;

struct NormCall {
  const void* values;
  Dtype dtype;
  int64_t length;
  float* workspace;
  float* totals;
};

// Both only queue work. They throw a std::exception if the device refuses it.
void adam(StreamHandle, const AdamCall&, const std::vector<AdamGroup>& groups);
void norm(StreamHandle, const NormCall&);

}  // namespace anyzero
