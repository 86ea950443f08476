// What torch asks of an accelerator: devices, streams, events, generators and pinned memory.
#pragma once

namespace sim {

void register_driver();

}  // namespace sim
