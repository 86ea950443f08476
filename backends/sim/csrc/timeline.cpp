#include "timeline.h"

#include <algorithm>
#include <array>
#include <limits>

#include "machine.h"

namespace sim {
namespace {

constexpr c10::StreamId kDefaultStreamId = 0;

struct Timeline {
  std::unordered_map<c10::Stream, Clock> clocks;
  Clock host;
  c10::StreamId last_stream_id = kDefaultStreamId;
};

thread_local c10::DeviceIndex selected_device = 0;
thread_local std::array<c10::StreamId, std::numeric_limits<c10::DeviceIndex>::max()>
    selected_streams{};

c10::Device resolve(c10::Device device) {
  if (!device.has_index()) return current_device();
  TORCH_CHECK(device.index() < settings().devices, "There is no device ", device, ". There are ",
              static_cast<int>(settings().devices), " simulated devices.");
  return device;
}

void join(Clock& clock, const Clock& other) {
  for (const auto& [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

bool covers(const Clock& clock, Moment moment) {
  const auto found = clock.find(moment.stream);
  return moment.tick <= (found == clock.end() ? 0 : found->second);
}

}  // namespace

c10::Device current_device() { return {kDeviceType, selected_device}; }

void set_current_device(c10::Device device) { selected_device = resolve(device).index(); }

c10::Stream current_stream(c10::Device device) {
  device = resolve(device);
  return c10::Stream(c10::Stream::UNSAFE, device, selected_streams[device.index()]);
}

void set_current_stream(c10::Stream stream) {
  selected_streams[resolve(stream.device()).index()] = stream.id();
}

c10::Stream default_stream(c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, resolve(device), kDefaultStreamId);
}

c10::Stream new_stream(c10::Device device) {
  TORCH_CHECK(settings().has_streams, "This device has no streams: ANYZERO_SIM_WITHOUT says so.");
  const auto held = lock();
  return c10::Stream(c10::Stream::UNSAFE, resolve(device), ++immortal<Timeline>().last_stream_id);
}

std::vector<c10::Stream> streams_of(c10::Device device) {
  const auto held = lock();
  std::vector<c10::Stream> streams;
  for (const auto& [stream, clock] : immortal<Timeline>().clocks) {
    if (stream.device() == resolve(device)) streams.push_back(stream);
  }
  return streams;
}

std::string name_of(c10::Stream stream) {
  if (stream.id() == kDefaultStreamId) return c10::str("the default stream of ", stream.device());
  return c10::str("stream ", stream.id(), " of ", stream.device());
}

Moment enqueue(c10::Stream stream) {
  const auto held = lock();
  return {stream, ++immortal<Timeline>().clocks[stream][stream]};
}

Moment latest(c10::Stream stream) {
  const auto held = lock();
  return {stream, immortal<Timeline>().clocks[stream][stream]};
}

Clock clock_of(c10::Stream stream) {
  const auto held = lock();
  return immortal<Timeline>().clocks[stream];
}

void order_after(c10::Stream stream, const Clock& clock) {
  const auto held = lock();
  join(immortal<Timeline>().clocks[stream], clock);
}

void order_host_after(const Clock& clock) {
  const auto held = lock();
  join(immortal<Timeline>().host, clock);
}

bool has_passed(Moment moment) {
  const auto held = lock();
  return covers(immortal<Timeline>().host, moment);
}

bool precedes(Moment moment, c10::Stream stream) {
  const auto held = lock();
  return has_passed(moment) || covers(immortal<Timeline>().clocks[stream], moment);
}

}  // namespace sim
