#include "ops.h"

#include <algorithm>
#include <stdexcept>

#include "thread_pool.h"

namespace anyzero {
namespace {

constexpr size_t kTaskLength = 1 << 16;

size_t tasks_for(size_t length) { return (length + kTaskLength - 1) / kTaskLength; }

struct HostMath {
  static float sqrt(float x) { return sqrtf(x); }
  // Through fp64, so that every C library rounds alike.
  static float expm1(float x) { return float(::expm1(double(x))); }
};

AnyRule at_step(const AnyRule& group, int step) {
  return std::visit([=](auto rule) { return AnyRule(rule.template at_step<HostMath>(step)); },
                    group);
}

// A range of one segment.
struct Task {
  int64_t segment;
  size_t begin, end;
  AnyRule rule;
};

template <class Run>
void for_each_task(int threads, const StepCall& call, const std::vector<AnyRule>& groups, Run run) {
  if (*call.skip) return;
  std::vector<Task> tasks;
  const int64_t offset = call.offset, length = call.length;
  for (int64_t index = 0; index < call.segment_count; ++index) {
    const Segment& segment = call.segments[index];
    const size_t begin = std::clamp(segment.start, offset, offset + length) - offset;
    const size_t end = std::clamp(segment.stop, offset, offset + length) - offset;
    if (call.steps[index] <= 0 || begin >= end) continue;
    const AnyRule rule = at_step(groups.at(segment.group), call.steps[index]);
    for (size_t start = begin; start < end; start += kTaskLength) {
      tasks.push_back({index, start, std::min(start + kTaskLength, end), rule});
    }
  }
  parallel_for(tasks.size(), int(std::min<size_t>(threads, tasks_for(length))),
               [&](size_t index) { run(tasks[index]); });
}

}  // namespace

void step(const Kernels& kernels, int threads, const StepCall& call,
          const std::vector<AnyRule>& groups) {
  for_each_task(threads, call, groups,
                [&](const Task& task) { kernels.step(call, task.rule, task.begin, task.end); });
}

void narrow_step(const Kernels& kernels, int threads, const NarrowCall& call,
                 const std::vector<AnyRule>& groups) {
  static_assert(kTaskLength % kStateBlock == 0);
  for_each_task(threads, call, groups, [&](const Task& task) {
    const uint32_t noise_offset = call.noise_offsets[task.segment] + uint32_t(call.offset);
    kernels.narrow->step(call, task.rule, noise_offset, task.begin, task.end);
  });
}

Norm norm(const Kernels& kernels, int threads, const void* values, Dtype dtype, size_t length) {
  std::vector<Norm> parts(tasks_for(length));
  parallel_for(parts.size(), threads, [&](size_t index) {
    const size_t begin = index * kTaskLength;
    parts[index] = kernels.norm(values, dtype, begin, std::min(begin + kTaskLength, length));
  });
  Norm total;
  for (const Norm& part : parts) total += part;
  return total;
}

void sum(const Kernels& kernels, int threads, char* output, const std::vector<const char*>& terms,
         Dtype dtype, size_t length) {
  parallel_for(tasks_for(length), threads, [&](size_t index) {
    const size_t begin = index * kTaskLength, offset = begin * size_of(dtype);
    std::vector<const void*> sources;
    for (const char* term : terms) sources.push_back(term + offset);
    kernels.sum(output + offset, sources.data(), int(sources.size()), dtype,
                std::min(kTaskLength, length - begin));
  });
}

}  // namespace anyzero
