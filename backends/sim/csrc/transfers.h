// Non-blocking copies to and from pinned memory, for as long as the host has not waited for them.
#pragma once

#include <functional>
#include <string>

#include "block.h"

namespace sim {

// Runs `copy`, which reads or writes `host`. What it writes reads as NaN until the host has waited.
void start_transfer(Span host, Access access, Moment moment, const std::function<void()>& copy);

// Completes the transfers that the host now knows to have finished.
void land_transfers();

// Reports any transfer that the host, in `work`, touches too soon.
void check_host_access(Span host, Access access, const std::string& work);

// Reports uploads whose source has changed, which catches writes that went around torch.
void check_upload_sources();

}  // namespace sim
