#include "copy.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "capture.h"
#include "host.h"
#include "launch.h"
#include "pinned.h"
#include "transfers.h"

namespace sim {
namespace {

constexpr char kCopy[] = "aten::copy_";

void copy_on_devices(Launch& launch, const at::Tensor& destination, const at::Tensor& source) {
  // Between two devices CUDA makes each one's current stream wait for the other's.
  const c10::Stream receiving = current_stream(destination.device());
  order_after(launch.stream(), clock_of(receiving));
  const at::Tensor from = launch.use(source, Access::kRead);
  launch.use(destination, Access::kWrite).copy_(from);
  order_after(receiving, clock_of(launch.stream()));
}

void copy_with_host(Launch& launch, const at::Tensor& destination, const at::Tensor& source,
                    bool non_blocking) {
  const bool is_upload = source.is_cpu();
  const at::Tensor& host = is_upload ? source : destination;
  const Access host_access = is_upload ? Access::kRead : Access::kWrite;
  const at::Tensor from = is_upload ? source : launch.use(source, Access::kRead);
  const at::Tensor to = is_upload ? launch.use(destination, Access::kWrite) : destination;
  const Span span = span_of(host);
  // CUDA stages a host tensor that has gaps in pageable memory.
  const bool is_direct = pinned_allocation(span.begin) && host.is_non_overlapping_and_dense();
  if (non_blocking && is_direct) {
    if (!launch.is_captured()) {
      start_transfer(span, host_access, launch.moment(), [&] { to.copy_(from); });
    } else if (is_upload) {
      to.copy_(from);
    }
    return;
  }
  // A non-blocking upload from pageable memory has read its source when it returns, and no more.
  const bool only_stalls = non_blocking && is_upload && !launch.is_captured();
  only_stalls ? count_stall() : synchronise(launch.stream());
  check_host_access(span, host_access, kCopy);
  to.copy_(from);
}

}  // namespace

void copy(const at::Tensor& destination, const at::Tensor& source, bool non_blocking) {
  if (destination.numel() == 0 || destination.is_same(source)) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Launch launch(kCopy, (source.is_privateuseone() ? source : destination).device());
  if (source.is_privateuseone() && destination.is_privateuseone()) {
    copy_on_devices(launch, destination, source);
  } else {
    copy_with_host(launch, destination, source, non_blocking);
  }
  if (launch.is_captured()) {
    capture_step([to = destination.tensor_data(), from = source.tensor_data(), non_blocking] {
      copy(to, from, non_blocking);
    });
  }
}

}  // namespace sim
