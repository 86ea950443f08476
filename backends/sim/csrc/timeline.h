// Which work is certain to come before which, as a vector clock for each stream and for the host.
//
// Work really runs at once, as it is enqueued. The clocks say what a device would have guaranteed.
#pragma once

#include <c10/core/Stream.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace sim {

// For each stream, how many of its pieces of work have finished.
using Clock = std::unordered_map<c10::Stream, uint64_t>;

// The end of a stream's `tick`-th piece of work.
struct Moment {
  c10::Stream stream;
  uint64_t tick;
};

// As in CUDA, each thread has its own current device and its own current streams.
c10::Device current_device();
void set_current_device(c10::Device device);
c10::Stream current_stream(c10::Device device);
void set_current_stream(c10::Stream stream);

c10::Stream default_stream(c10::Device device);
c10::Stream new_stream(c10::Device device);
std::vector<c10::Stream> streams_of(c10::Device device);
std::string name_of(c10::Stream stream);

Moment enqueue(c10::Stream stream);
Moment latest(c10::Stream stream);
Clock clock_of(c10::Stream stream);
void order_after(c10::Stream stream, const Clock& clock);
void order_host_after(const Clock& clock);

// Whether the host knows that the moment has passed.
bool has_passed(Moment moment);
// Whether the moment comes before whatever is next enqueued on the stream.
bool precedes(Moment moment, c10::Stream stream);

}  // namespace sim
