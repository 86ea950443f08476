// Whole ops: they cut the work into tasks and run the kernels on several threads.
#pragma once

#include <vector>

#include "kernels.h"

namespace anyzero {

struct Segment {
  int64_t start, stop, group;
};

struct StepControl {
  const Segment* segments;
  const int32_t* steps;
  size_t segment_count;
  float scale;
  bool skip;
};

// The buffers hold the elements [offset, offset + length) of the shard that the segments describe.
void adam_step(const Kernels&, int threads, const AdamBuffers&, int64_t offset, int64_t length,
               const StepControl&, const std::vector<AdamGroup>& groups);

// The result does not depend on the number of threads.
Norm norm(const Kernels&, int threads, const void* values, Dtype, size_t length);

}  // namespace anyzero
