// One element-wise step's arguments, as Python passes them and as kernels take them.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "step_math.h"

namespace anyzero {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

struct Segment {
  int64_t start, stop, group;
};

// Every pointer is to the device's memory.
struct StepCall {
  float* master;
  float* state[kMostStates];  // null where the optimizer keeps none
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

using Address = uintptr_t;

template <class T = char>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// What `anyzero.hal.ops.step_addresses` returns.
using StepAddresses = std::tuple<Address, std::vector<Address>, Address, int, Address, int, int64_t,
                                 int64_t, Address, Address, int64_t, Address, Address>;

inline StepCall step_call(const StepAddresses& addresses) {
  auto [master, state, gradient, gradient_dtype, weights, weights_dtype, offset, length, segments,
        steps, segment_count, scale, skip] = addresses;
  state.resize(kMostStates);
  return {at<float>(master),
          {at<float>(state[0]), at<float>(state[1])},
          at(gradient),
          Dtype(gradient_dtype),
          at(weights),
          Dtype(weights_dtype),
          offset,
          length,
          at<Segment>(segments),
          at<int32_t>(steps),
          segment_count,
          at<float>(scale),
          at<uint8_t>(skip)};
}

template <class Rule>
std::vector<AnyRule> rules_for(const std::vector<typename Rule::Group>& groups) {
  std::vector<AnyRule> rules;
  for (const auto& group : groups) rules.push_back(Rule::from(group));
  return rules;
}

// Calls visit with a value of each rule's type.
template <class Visit, class... Rules>
void for_each_rule(Visit visit, std::variant<Rules...>) {
  (visit(Rules()), ...);
}

template <class Visit>
void for_each_rule(Visit visit) {
  for_each_rule(visit, AnyRule());
}

}  // namespace anyzero
