#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "machine.h"
#include "timeline.h"

namespace sim {
namespace {

struct DeviceGenerator final : c10::GeneratorImpl {
  DeviceGenerator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host(std::move(host)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  DeviceGenerator* clone_impl() const override {
    return new DeviceGenerator(device(), host.clone());
  }

  at::Generator host;
};

void swap_with_host_default(at::Generator& generator) {
  at::Generator host_default = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = host_default.get_state();
  host_default.set_state(generator.get_state());
  generator.set_state(state);
}

}  // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<DeviceGenerator>(default_stream(device).device(),
                                             at::detail::createCPUGenerator());
}

const at::Generator& default_generator(c10::Device device) {
  const auto held = lock();
  device = default_stream(device).device();
  auto& generator = immortal<std::unordered_map<c10::Device, at::Generator>>()[device];
  if (!generator.defined()) generator = new_generator(device);
  return generator;
}

at::Generator host_generator(const std::optional<at::Generator>& given, c10::Device device) {
  const at::Generator& generator = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(generator.device().type() == kDeviceType, "Expected a '", kDeviceType,
              "' device type for generator but found '", generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->host;
}

BorrowedDefaultGenerator::BorrowedDefaultGenerator(c10::Device device)
    : borrowed_(host_generator(std::nullopt, device)) {
  swap_with_host_default(borrowed_);
}

BorrowedDefaultGenerator::~BorrowedDefaultGenerator() { swap_with_host_default(borrowed_); }

}  // namespace sim
