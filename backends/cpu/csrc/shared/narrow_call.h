// The narrow step's arguments, as Python passes them and as kernels take them.
#pragma once

#include "narrow_math.h"
#include "step_call.h"

namespace anyzero {

enum class StateKind { kFloat32, kBFloat16, kRecords };

// The master and the state that a StepCall points at are of these types here.
struct NarrowCall : StepCall {
  Dtype master_dtype;
  StateKind state_kind;
  const uint32_t* noise_offsets;  // for each segment
  uint32_t noise_key;
};

// What `anyzero.hal.ops.narrow_arguments` returns.
using NarrowArguments = std::tuple<int, int, Address, uint32_t>;

inline NarrowCall narrow_call(const StepAddresses& addresses, const NarrowArguments& arguments) {
  const auto [master_dtype, state_kind, noise_offsets, noise_key] = arguments;
  return {step_call(addresses), Dtype(master_dtype), StateKind(state_kind),
          at<uint32_t>(noise_offsets), noise_key};
}

}  // namespace anyzero
