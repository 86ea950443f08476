// What one thread does in the fused step. Each block updates one tile of the chunk.
#pragma once

#include "elements.h"
#include "ops.h"

namespace anyzero {

constexpr int kStepPack = 4;
constexpr int64_t kStepTile = 4 * kStepPack * kBlockThreads;

// Groups travel as kernel arguments, which needs no copy. SYCL promises only 1,024 bytes of those.
constexpr int kGroupsPerLaunch = 16;

template <class Rule, class Gradient, class Weight>
struct StepWork {
  StepCall call;
  int64_t first_group;
  Rule groups[kGroupsPerLaunch];

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    if (*call.skip) return;
    const float scale = *call.scale;
    const int64_t begin = call.offset + thread.block() * kStepTile;
    const int64_t end = lesser(begin + kStepTile, call.offset + call.length);
    for (int64_t index = first_ending_after(begin); index < call.segment_count; ++index) {
      const Segment segment = call.segments[index];
      if (segment.start >= end) break;
      const int64_t slot = segment.group - first_group;
      const int32_t step = call.steps[index];
      if (step <= 0 || slot < 0 || slot >= kGroupsPerLaunch) continue;
      const Rule rule = groups[slot].template at_step<Thread>(step);
      for_each_pack<kStepPack>(
          call.master, greater(segment.start, begin) - call.offset,
          lesser(segment.stop, end) - call.offset, thread.index(), kBlockThreads,
          [&](int64_t at, auto count) { update<Thread, decltype(count)::value>(rule, scale, at); });
    }
  }

  ANYZERO_DEVICE int64_t first_ending_after(int64_t position) const {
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
