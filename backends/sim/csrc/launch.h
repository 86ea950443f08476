// One piece of work on a device's current stream, and the device tensors that it uses.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <string>
#include <utility>
#include <vector>

#include "block.h"

namespace sim {

void check_dtype(c10::ScalarType dtype);

class Launch {
 public:
  Launch(std::string work, c10::Device device);

  Moment moment() const { return moment_; }
  c10::Stream stream() const { return moment_.stream; }
  bool is_captured() const { return is_captured_; }

  // What the work does after the host has waited for it is still to be waited for.
  void resume() { moment_ = enqueue(stream()); }

  // Logs the access, and returns a host tensor over the same memory for a CPU kernel to use.
  at::Tensor use(const at::Tensor& tensor, Access access);
  // The device tensor for what a CPU kernel returned or wrote: the one that it stood in for,
  // resized if the kernel resized it, or else a new one.
  at::Tensor adopt(const at::Tensor& host);
  // Carries over every resizing, including that of arguments which the kernel does not return.
  void adopt_written();

 private:
  struct Alias {
    at::Tensor device, host;
    bool is_written;
  };

  void log(const at::Tensor& tensor, Access access);
  c10::Storage host_storage(const c10::Storage& storage) const;
  void follow_resizing(const Alias& alias);

  // The CPU kernels stand for the device, so they are not the host's own work.
  at::DisableRecordFunctionGuard unobserved_;
  c10::DeviceGuard on_device_;
  std::string work_;
  Moment moment_;
  bool is_captured_;
  std::vector<Alias> aliases_;
};

}  // namespace sim
