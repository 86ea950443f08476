// The host's waits for the device.
#pragma once

#include <cstdint>

#include "timeline.h"

namespace sim {

// The host finds that work has finished, without having waited, as when it polls an event.
void observe(const Clock& clock);
void synchronise(const Clock& clock);
void synchronise(c10::Stream stream);
void synchronise(c10::Device device);

// For a call that may hold the host up, but promises nothing about the device.
void count_stall();
int64_t host_synchronisations();

}  // namespace sim
