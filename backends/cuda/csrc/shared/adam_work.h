// What one thread does in the fused step. Each block updates one tile of the chunk.
#pragma once

#include "elements.h"
#include "ops.h"

namespace anyzero {

constexpr int kAdamPack = 4;
constexpr int64_t kAdamTile = 4 * kAdamPack * kBlockThreads;

// Groups travel as kernel arguments, which needs no copy. SYCL promises only 1,024 bytes of those.
constexpr int kGroupsPerLaunch = 16;

// The device adds the bias corrections, since it alone knows the steps. Some GPUs have no fp64.
struct GroupPlan {
  AdamCoefficients uncorrected;
  float log_beta1, log_beta2;  // minus infinity turns a correction into 1
};

inline GroupPlan plan_group(AdamGroup group) {
  const auto log_of = [corrects = group.bias_correction](double beta) {
    return corrects && beta > 0 ? float(log(beta)) : -INFINITY;
  };
  group.bias_correction = false;
  return {adam_coefficients(group, 1, 1), log_of(group.beta1), log_of(group.beta2)};
}

template <class Gradient, class Weight>
struct AdamWork {
  AdamCall call;
  int64_t first_group;
  GroupPlan groups[kGroupsPerLaunch];

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    if (*call.skip) return;
    const int64_t begin = call.offset + thread.block() * kAdamTile;
    const int64_t end = lesser(begin + kAdamTile, call.offset + call.length);
    for (int64_t index = first_ending_after(begin); index < call.segment_count; ++index) {
      const Segment segment = call.segments[index];
      if (segment.start >= end) break;
      const int64_t slot = segment.group - first_group;
      const int32_t step = call.steps[index];
      if (step <= 0 || slot < 0 || slot >= kGroupsPerLaunch) continue;
      const AdamCoefficients c = coefficients<Thread>(groups[slot], step);
      for_each_pack<kAdamPack>(
          call.master, greater(segment.start, begin) - call.offset,
          lesser(segment.stop, end) - call.offset, thread.index(), kBlockThreads,
          [&](int64_t at, auto count) { update<Thread, decltype(count)::value>(c, at); });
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

  template <class Thread>
  ANYZERO_DEVICE AdamCoefficients coefficients(const GroupPlan& group, int32_t step) const {
    // 1 - pow(beta, step) would lose half its digits in fp32.
    AdamCoefficients c = group.uncorrected;
    c.gradient_scale = *call.scale;
    c.step_size /= -Thread::expm1(float(step) * group.log_beta1);
    c.root_correction /= Thread::sqrt(-Thread::expm1(float(step) * group.log_beta2));
    return c;
  }

  template <class Thread, int kCount>
  ANYZERO_DEVICE void update(const AdamCoefficients& c, int64_t at) const {
    auto master = load<kCount>(call.master + at);
    auto mean = load<kCount>(call.mean + at);
    auto square = load<kCount>(call.square + at);
    const auto gradient = load<kCount>(static_cast<const Gradient*>(call.gradient) + at);
    Pack<Weight, kCount> weights;
    for (int lane = 0; lane < kCount; ++lane) {
      adam_update(c, float(gradient.at[lane]), master.at[lane], mean.at[lane], square.at[lane],
                  [](float x) { return Thread::sqrt(x); });
      weights.at[lane] = Weight(master.at[lane]);
    }
    store(call.master + at, master);
    store(call.mean + at, mean);
    store(call.square + at, square);
    if (call.weights) store(static_cast<Weight*>(call.weights) + at, weights);
  }
};

}  // namespace anyzero
