#include "launch.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "capture.h"
#include "machine.h"
#include "memory.h"

namespace sim {
namespace {

at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                       model.dtype());
  c10::TensorImpl* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  impl->_set_conj(model.is_conj());
  impl->_set_neg(model.is_neg());
  return view;
}

}  // namespace

void check_dtype(c10::ScalarType dtype) {
  TORCH_CHECK(std::ranges::count(settings().removed_dtypes, dtype) == 0, "This device has no ",
              c10::getDtypeNames(dtype).first, ": ANYZERO_SIM_WITHOUT says so.");
}

Launch::Launch(std::string work, c10::Device device)
    : on_device_(device),
      work_(std::move(work)),
      moment_(enqueue(current_stream(device))),
      is_captured_(is_capturing(moment_.stream)) {}

at::Tensor Launch::use(const at::Tensor& tensor, Access access) {
  log(tensor, access);
  // Kernels tell in-place and overlapping arguments by identity, so that is kept.
  auto alias = std::ranges::find_if(aliases_, [&](auto& a) { return a.device.is_same(tensor); });
  if (alias == aliases_.end()) {
    at::Tensor host = view_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
    alias = aliases_.insert(alias, {tensor, std::move(host), false});
  }
  alias->is_written |= access == Access::kWrite;
  return alias->host;
}

at::Tensor Launch::adopt(const at::Tensor& host) {
  for (const Alias& alias : aliases_) {
    if (alias.is_written && alias.host.is_same(host)) return alias.device;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided && !host.is_quantized(), work_,
                              " makes a kind of tensor that the simulated device does not have.");
  const size_t size = host.storage().nbytes();
  const c10::Storage storage({}, size, device_allocator(), /*resizable=*/true);
  at::Tensor result = view_like(host, storage, c10::DispatchKey::PrivateUse1);
  log(result, Access::kWrite);
  if (size) std::memcpy(storage.mutable_data(), host.storage().data(), size);
  return result;
}

void Launch::adopt_written() {
  for (const Alias& alias : aliases_) {
    if (alias.is_written) follow_resizing(alias);
  }
}

void Launch::log(const at::Tensor& tensor, Access access) {
  check_dtype(tensor.scalar_type());
  if (tensor.numel() == 0) return;
  const Span span = span_of(tensor);
  const c10::Storage& storage = tensor.storage();
  const size_t needed = span.end - static_cast<const std::byte*>(storage.data());
  TORCH_CHECK(needed <= storage.nbytes(), "Illegal memory access: ", work_, " ", verb(access),
              " a tensor that needs ", needed, " bytes, but its storage has ", storage.nbytes(),
              ". It has been freed or shrunk.");
  if (Block* block = block_of(storage.data_ptr())) block->log(span, access, moment_, work_);
  if (is_captured_ && access == Access::kWrite) undo_after_capture(tensor);
}

c10::Storage Launch::host_storage(const c10::Storage& storage) const {
  for (const Alias& alias : aliases_) {
    if (alias.device.storage().is_alias_of(storage)) return alias.host.storage();
  }
  return {{},
          storage.nbytes(),
          c10::DataPtr(storage.mutable_data(), c10::kCPU),
          c10::GetCPUAllocator(),
          /*resizable=*/true};
}

void Launch::follow_resizing(const Alias& alias) {
  const at::Tensor &host = alias.host, &device = alias.device;
  const bool has_moved = host.storage().data() != device.storage().data();
  if (!has_moved && host.sizes() == device.sizes() && host.strides() == device.strides()) return;
  const size_t size = host.storage().nbytes();
  if (size > device.storage().nbytes()) resize_storage(device.storage(), size);
  device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                      host.storage_offset());
  log(device, Access::kWrite);
  if (has_moved && size) std::memcpy(device.storage().mutable_data(), host.storage().data(), size);
}

}  // namespace sim
