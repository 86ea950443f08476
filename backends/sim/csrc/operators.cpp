#include "operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_to_copy_native.h>
#include <torch/library.h>

#include "arguments.h"
#include "copy.h"
#include "fallback.h"
#include "launch.h"
#include "machine.h"
#include "memory.h"

namespace sim {
namespace {

using c10::DispatchKey;
using std::optional;

constexpr c10::DispatchKeySet kDeviceKeys(DispatchKey::PrivateUse1);

c10::ScalarType checked_dtype(optional<c10::ScalarType> dtype, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  check_dtype(c10::dtype_or_default(dtype));
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                 optional<c10::Device> device, optional<bool> pin_memory,
                 optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(size, device_allocator(), kDeviceKeys,
                                   checked_dtype(dtype, pin_memory), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         optional<c10::ScalarType> dtype, optional<c10::Layout>,
                         optional<c10::Device> device, optional<bool> pin_memory) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kDeviceKeys,
                                           checked_dtype(dtype, pin_memory));
}

at::Tensor& copy_into(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  copy(self, source, non_blocking);
  return self;
}

// torch pins the result of a non-blocking download, which a device without pinning cannot do.
at::Tensor to_copy(const at::Tensor& self, optional<c10::ScalarType> dtype,
                   optional<c10::Layout> layout, optional<c10::Device> device,
                   optional<bool> pin_memory, bool non_blocking,
                   optional<c10::MemoryFormat> format) {
  return at::native::_to_copy(self, dtype, layout, device, pin_memory,
                              non_blocking && settings().has_pinning, format);
}

at::Tensor& set_to_nothing(at::Tensor& self) {
  const c10::DeviceGuard on_its_device(self.device());
  return self.set_(c10::Storage({}, 0, device_allocator(), /*resizable=*/true), 0, {0}, {});
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  const auto held = lock();
  if (Block* block = block_of(self.storage().data_ptr())) block->record_stream(stream);
}

// Without it `Module.to` would untie shared weights, and `.data` could not change device.
bool can_swap_data(const at::Tensor& self, const at::Tensor& other) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && tensor.layout() == c10::kStrided;
  };
  return is_dense(self) && is_dense(other) &&
         self.unsafeGetTensorImpl()->is_python_dispatch() ==
             other.unsafeGetTensorImpl()->is_python_dispatch();
}

// The CPU's kernels for these work on any device's tensors.
void change_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  const c10::DeviceGuard on_its_device(self.device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

torch::Library& library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// The fallback alone would lose to any generic kernel, and those round differently or refuse.
void prefer_cpu_kernels(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    const bool is_convolution =
        name.name == "aten::convolution" || name.name == "aten::convolution_backward";
    if (!is_convolution && !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    aten.impl(c10::toString(name).c_str(),
              changes_only_metadata(op->schema())
                  ? torch::CppFunction::makeFromBoxedFunction<change_metadata>()
                  : torch::CppFunction::makeFromBoxedFunction<run_on_device>());
  }
}

}  // namespace

void register_operators() {
  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy_into);
  aten.impl("_to_copy", to_copy);
  aten.impl("set_", set_to_nothing);
  aten.impl("record_stream", record_stream);
  aten.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library("aten", DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", can_swap_data);
  prefer_cpu_kernels(aten);
  library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<run_on_device>());
}

}  // namespace sim
