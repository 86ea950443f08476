// Sees which host tensors torch's operators read and write, on every thread.
#pragma once

namespace sim {

// Watching slows every operator, so it is on only while a transfer is in flight.
void watch_host(bool enabled);

}  // namespace sim
