// What Python calls, as `torch.ops.anyzero_sim`. The rest goes through torch's own interfaces.
#include <torch/library.h>

#include "capture.h"
#include "driver.h"
#include "generator.h"
#include "host.h"
#include "launch.h"
#include "machine.h"
#include "operators.h"
#include "transfers.h"

namespace sim {
namespace {

void switch_on(int64_t devices, int64_t capacity, bool has_streams, bool has_pinning, bool has_fp64,
               bool has_bf16) {
  settings() = {static_cast<c10::DeviceIndex>(devices),
                static_cast<size_t>(capacity),
                has_streams,
                has_pinning,
                {}};
  if (!has_fp64) settings().removed_dtypes = {c10::kDouble, c10::kComplexDouble};
  if (!has_bf16) settings().removed_dtypes.push_back(c10::kBFloat16);
  register_driver();
  register_operators();
}

// Enqueues work that the caller does itself, through the host tensors that this returns.
std::vector<at::Tensor> enqueue_work(std::string work, at::TensorList reads,
                                     at::TensorList writes) {
  Launch launch(work, current_device());
  TORCH_CHECK(!launch.is_captured(), "The simulated device cannot capture ", work, " in a graph.");
  std::vector<at::Tensor> on_host;
  for (const auto& [tensors, access] :
       {std::pair(reads, Access::kRead), {writes, Access::kWrite}}) {
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == current_device(), "Expected a tensor on ", current_device(),
                  " for ", work, ", but found one on ", tensor.device(), ".");
      on_host.push_back(launch.use(tensor, access));
    }
  }
  return on_host;
}

std::vector<std::string> take_all_faults() {
  check_upload_sources();
  return take_faults();
}

}  // namespace

TORCH_LIBRARY(anyzero_sim, library) {
  library.def("switch_on", switch_on);
  library.def("enqueue_work", enqueue_work);
  library.def("take_faults", take_all_faults);
  library.def("host_synchronisations", host_synchronisations);
  library.def("default_generator", [](c10::Device device) { return default_generator(device); });
  library.def("begin_capture", [] { begin_capture(current_stream(current_device())); });
  library.def("end_capture", end_capture);
  library.def("replay_graph", replay_graph);
  library.def("release_graph", release_graph);
}

}  // namespace sim
