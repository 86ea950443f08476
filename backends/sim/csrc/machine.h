// What the whole simulation shares: its settings, its lock and the faults that it has found.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <mutex>
#include <string>
#include <vector>

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;

struct Settings {
  c10::DeviceIndex devices = 0;
  size_t capacity = 0;
  bool has_streams = true;
  bool has_pinning = true;
  std::vector<c10::ScalarType> removed_dtypes;
};

Settings& settings();

// Never release a tensor while holding it: that can need the GIL, whose holder may be waiting here.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

// A fault that is already waiting to be taken is not listed again.
void report(std::string fault);
std::vector<std::string> take_faults();

// State that is never destroyed, because tensors are still being freed as the process exits.
template <typename T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

}  // namespace sim
