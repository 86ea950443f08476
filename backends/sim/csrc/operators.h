// Gives torch's dispatcher a kernel for every operator on the device.
#pragma once

namespace sim {

void register_operators();

}  // namespace sim
