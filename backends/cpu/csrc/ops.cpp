#include "ops.h"

#include <algorithm>
#include <stdexcept>

#include "thread_pool.h"

namespace anyzero {
namespace {

constexpr size_t kTaskLength = 1 << 16;

size_t tasks_for(size_t length) { return (length + kTaskLength - 1) / kTaskLength; }

}  // namespace

void adam_step(const Kernels& kernels, int threads, const AdamBuffers& buffers, int64_t offset,
               int64_t length, const StepControl& control, const std::vector<AdamGroup>& groups) {
  if (control.skip) return;
  struct Task {
    size_t begin, end;
    AdamCoefficients coefficients;
  };
  std::vector<Task> tasks;
  for (size_t index = 0; index < control.segment_count; ++index) {
    const Segment& segment = control.segments[index];
    const size_t begin = std::clamp(segment.start, offset, offset + length) - offset;
    const size_t end = std::clamp(segment.stop, offset, offset + length) - offset;
    if (control.steps[index] <= 0 || begin >= end) continue;
    const auto c = adam_coefficients(groups.at(segment.group), control.steps[index], control.scale);
    for (size_t start = begin; start < end; start += kTaskLength) {
      tasks.push_back({start, std::min(start + kTaskLength, end), c});
    }
  }
  parallel_for(tasks.size(), int(std::min<size_t>(threads, tasks_for(length))), [&](size_t index) {
    kernels.adam(buffers, tasks[index].coefficients, tasks[index].begin, tasks[index].end);
  });
}

Norm norm(const Kernels& kernels, int threads, const void* values, Dtype dtype, size_t length) {
  std::vector<Norm> parts(tasks_for(length));
  parallel_for(parts.size(), threads, [&](size_t index) {
    const size_t begin = index * kTaskLength;
    parts[index] = kernels.norm(values, dtype, begin, std::min(begin + kTaskLength, length));
  });
  Norm total;
  for (const Norm& part : parts) {
    total.squares += part.squares;
    total.finite &= part.finite;
  }
  return total;
}

}  // namespace anyzero
