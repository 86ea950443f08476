// What one thread does in the fused step. Each block updates one tile of the chunk.
#pragma once

#include "elements.h"
#include "ops.h"

namespace anyzero {

constexpr int kStepPack = 4;

// Groups travel as kernel arguments, which needs no copy. SYCL promises only 1,024 bytes of those.
constexpr int kGroupsPerLaunch = 16;

ANYZERO_DEVICE int64_t first_ending_after(const StepCall& call, int64_t position) {
  int64_t low = 0, high = call.segment_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (call.segments[middle].stop > position) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Calls visit(rule, segment's index, begin, end) for what the thread's tile has of each segment
// that this launch updates. The positions count in the chunk.
template <class Work, class Thread, class Visit>
ANYZERO_DEVICE void for_each_segment(const Work& work, const Thread& thread, Visit visit) {
  const StepCall& call = work.call;
  if (*call.skip) return;
  const int64_t begin = call.offset + thread.block() * Work::kTile;
  const int64_t end = lesser(begin + Work::kTile, call.offset + call.length);
  for (int64_t index = first_ending_after(call, begin); index < call.segment_count; ++index) {
    const Segment segment = call.segments[index];
    if (segment.start >= end) break;
    const int64_t slot = segment.group - work.first_group;
    const int32_t step = call.steps[index];
    if (step <= 0 || slot < 0 || slot >= kGroupsPerLaunch) continue;
    visit(work.groups[slot].template at_step<Thread>(step), index,
          greater(segment.start, begin) - call.offset, lesser(segment.stop, end) - call.offset);
  }
}

template <class Rule, class Gradient, class Weight>
struct StepWork {
  static constexpr int64_t kTile = 4 * kStepPack * kBlockThreads;

  StepCall call;
  int64_t first_group;
  Rule groups[kGroupsPerLaunch];

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    const float scale = *call.scale;
    for_each_segment(*this, thread, [&](const Rule& rule, int64_t, int64_t begin, int64_t end) {
      for_each_pack<kStepPack>(
          call.master, begin, end, thread.index(), kBlockThreads,
          [&](int64_t at, auto count) { update<Thread, decltype(count)::value>(rule, scale, at); });
    });
  }

  template <class Thread, int kCount>
  ANYZERO_DEVICE void update(const Rule& rule, float scale, int64_t at) const {
    auto master = load<kCount>(call.master + at);
    Pack<float, kCount> state[Rule::kStates] = {};
    for (int index = 0; index < Rule::kStates; ++index) {
      if (call.state[index]) state[index] = load<kCount>(call.state[index] + at);
    }
    const auto gradient = load<kCount>(static_cast<const Gradient*>(call.gradient) + at);
    Pack<Weight, kCount> weights;
    for (int lane = 0; lane < kCount; ++lane) {
      float own[Rule::kStates];
      for (int index = 0; index < Rule::kStates; ++index) own[index] = state[index].at[lane];
      rule.template update<Thread>(float(gradient.at[lane]) * scale, master.at[lane], own);
      for (int index = 0; index < Rule::kStates; ++index) state[index].at[lane] = own[index];
      weights.at[lane] = Weight(master.at[lane]);
    }
    store(call.master + at, master);
    for (int index = 0; index < Rule::kStates; ++index) {
      if (call.state[index]) store(call.state[index] + at, state[index]);
    }
    if (call.weights) store(static_cast<Weight*>(call.weights) + at, weights);
  }
};

}  // namespace anyzero
