// The devices' random number generators.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace sim {

at::Generator new_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);

// The host generator that a CPU kernel draws from in place of the given one or the default.
at::Generator host_generator(const std::optional<at::Generator>& given, c10::Device device);

// For CPU kernels that take no generator: while it lives, the host's default has the device's
// state.
class BorrowedDefaultGenerator {
 public:
  explicit BorrowedDefaultGenerator(c10::Device device);
  ~BorrowedDefaultGenerator();

 private:
  at::Generator borrowed_;
};

}  // namespace sim
