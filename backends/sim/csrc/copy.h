// Copies within a device, between devices, and to and from the host.
#pragma once

#include <ATen/core/Tensor.h>

namespace sim {

void copy(const at::Tensor& destination, const at::Tensor& source, bool non_blocking);

}  // namespace sim
