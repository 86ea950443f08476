#include "driver.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "capture.h"
#include "generator.h"
#include "host.h"
#include "machine.h"
#include "memory.h"
#include "pinned.h"

namespace sim {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

struct Event {
  Stream stream;
  Clock clock;
  bool is_captured;
  std::chrono::steady_clock::time_point time;
};

const Event& event_at(void* event) { return *static_cast<const Event*>(event); }

// None of this calls Python, so it is safe while an exception unwinds out of a backward pass.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  DeviceIndex deviceCount() const noexcept override { return settings().devices; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { set_current_device(device); }
  void uncheckedSetDevice(Device device) const noexcept override { set_current_device(device); }
  Device exchangeDevice(Device device) const override {
    const Device previous = current_device();
    set_current_device(device);
    return previous;
  }
  void synchronizeDevice(DeviceIndex index) const override {
    synchronise(Device(kDeviceType, index));
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return default_stream(device); }
  Stream getNewStream(Device device, int) const override { return new_stream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return new_stream(device); }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = current_stream(stream.device());
    set_current_stream(stream);
    return previous;
  }
  void synchronizeStream(const Stream& stream) const override { synchronise(stream); }
  bool isStreamCapturing(const Stream& stream) const override { return is_capturing(stream); }
  // Polling always succeeds, so that a loop which polls ends, and ends alike on every run.
  bool queryStream(const Stream& stream) const override {
    observe(clock_of(stream));
    return true;
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    const auto held = lock();
    if (Block* block = block_of(pointer)) block->record_stream(stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex index,
              c10::EventFlag) const override {
    destroyEvent(*event, index);
    *event =
        new Event{stream, clock_of(stream), is_capturing(stream), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (!event) return;
    const Event& awaited = event_at(event);
    order_after(stream, awaited.clock);
    if (awaited.is_captured && is_capturing(awaited.stream)) join_capture(stream);
  }
  bool queryEvent(void* event) const override {
    if (event) observe(event_at(event).clock);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    TORCH_CHECK(!event_at(event).is_captured, "The host cannot wait for an event in a graph.");
    synchronise(event_at(event).clock);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time)
        .count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return settings().devices; }
  DeviceIndex getCurrentDevice() const override { return current_device().index(); }
  void setCurrentDevice(DeviceIndex index) const override {
    set_current_device({kDeviceType, index});
  }
  DeviceIndex exchangeDevice(DeviceIndex index) const override {
    return immortal<Guard>().exchangeDevice({kDeviceType, index}).index();
  }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator({kDeviceType, index});
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return new_generator({kDeviceType, index});
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return pinned_allocation(data) != nullptr; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace

void register_driver() {
  c10::impl::registerDeviceGuard(kDeviceType, &immortal<Guard>());
  at::RegisterPrivateUse1HooksInterface(&immortal<Hooks>());
  c10::SetAllocator(kDeviceType, device_allocator());
}

}  // namespace sim
