#include "capture.h"

#include <memory>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "machine.h"
#include "span.h"
#include "timeline.h"

namespace sim {
namespace {

using Steps = std::vector<std::function<void()>>;

struct Overwritten {
  c10::Storage storage;
  size_t offset;
  std::vector<std::byte> bytes;
};

struct Capture {
  std::unordered_set<c10::Stream> streams;
  Steps steps;
  std::vector<Overwritten> overwritten;
};

struct Graphs {
  Capture capture;
  std::unordered_map<int64_t, std::shared_ptr<const Steps>> captured;
  int64_t last_number = 0;
};

}  // namespace

void begin_capture(c10::Stream stream) {
  const auto held = lock();
  TORCH_CHECK(immortal<Graphs>().capture.streams.empty(), "A graph is already being captured.");
  join_capture(stream);
}

int64_t end_capture() {
  Capture capture;  // declared first, so that its tensors are released after the lock
  const auto held = lock();
  Graphs& graphs = immortal<Graphs>();
  TORCH_CHECK(!graphs.capture.streams.empty(), "No graph is being captured.");
  std::swap(capture, graphs.capture);
  for (const auto& [storage, offset, bytes] : capture.overwritten | std::views::reverse) {
    if (offset + bytes.size() > storage.nbytes()) continue;
    std::ranges::copy(bytes, static_cast<std::byte*>(storage.mutable_data()) + offset);
  }
  // Work that never ran leaves nothing to wait for.
  for (const c10::Stream stream : capture.streams) order_host_after(clock_of(stream));
  graphs.captured[++graphs.last_number] = std::make_shared<Steps>(std::move(capture.steps));
  return graphs.last_number;
}

void replay_graph(int64_t graph) {
  auto held = lock();
  const auto steps = immortal<Graphs>().captured.at(graph);
  held.unlock();
  for (const auto& step : *steps) step();
}

void release_graph(int64_t graph) {
  auto held = lock();
  const auto released = immortal<Graphs>().captured.extract(graph);
  held.unlock();
}

bool is_capturing(c10::Stream stream) {
  const auto held = lock();
  return immortal<Graphs>().capture.streams.contains(stream);
}

void join_capture(c10::Stream stream) {
  const auto held = lock();
  immortal<Graphs>().capture.streams.insert(stream);
}

void capture_step(std::function<void()> step) {
  const auto held = lock();
  immortal<Graphs>().capture.steps.push_back(std::move(step));
}

void undo_after_capture(const at::Tensor& about_to_be_written) {
  const auto held = lock();
  const at::Tensor& tensor = about_to_be_written;
  immortal<Graphs>().capture.overwritten.push_back(
      {tensor.storage(), static_cast<size_t>(tensor.storage_offset() * tensor.itemsize()),
       span_of(tensor).bytes()});
}

}  // namespace sim
