// Any operator on the device: its CPU kernel, run on the device's memory under CUDA's rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace sim {

void run_on_device(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace sim
