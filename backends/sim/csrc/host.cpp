#include "host.h"

#include <atomic>

#include "capture.h"
#include "transfers.h"

namespace sim {
namespace {

std::atomic<int64_t> stalls = 0;

void observe_all_of(c10::Stream stream) {
  TORCH_CHECK(!is_capturing(stream), "The host cannot wait for ", name_of(stream),
              " while a graph is being captured on it.");
  observe(clock_of(stream));
}

}  // namespace

void observe(const Clock& clock) {
  order_host_after(clock);
  land_transfers();
}

void synchronise(const Clock& clock) {
  observe(clock);
  count_stall();
}

void synchronise(c10::Stream stream) {
  observe_all_of(stream);
  count_stall();
}

void synchronise(c10::Device device) {
  for (const c10::Stream stream : streams_of(device)) observe_all_of(stream);
  count_stall();
}

void count_stall() { ++stalls; }

int64_t host_synchronisations() { return stalls; }

}  // namespace sim
