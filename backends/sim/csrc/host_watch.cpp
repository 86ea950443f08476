#include "host_watch.h"

#include <ATen/record_function.h>

#include "arguments.h"
#include "machine.h"
#include "transfers.h"

namespace sim {
namespace {

// `tolist` and `numpy` are not operators, but both begin with this one.
constexpr std::string_view kStartOfExport = "aten::resolve_conj";

// Other operators reach memory only by calling these.
bool touches_memory(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_" || name == kStartOfExport) return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !changes_only_metadata(op.schema());
}

std::unique_ptr<at::ObserverContext> check_operator(const at::RecordFunction& call) {
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || !touches_memory(*op)) return nullptr;
  std::vector<std::pair<Span, Access>> accesses;
  bool runs_on_device = false;
  for_each_argument(op->schema(), call.inputs(), [&](const at::Tensor& tensor, Access access) {
    runs_on_device |= tensor.is_privateuseone();
    // Subclasses and traced tensors have no memory of their own to look at.
    const bool is_plain = !tensor.unsafeGetTensorImpl()->is_python_dispatch();
    if (tensor.is_cpu() && is_plain && tensor.has_storage()) {
      accesses.emplace_back(span_of(tensor), access);
    }
  });
  if (runs_on_device) return nullptr;  // the device's own kernels do the checking
  const std::string work = name->name == kStartOfExport ? "tolist or numpy" : name->name;
  for (const auto& [span, access] : accesses) check_host_access(span, access, work);
  return nullptr;
}

}  // namespace

void watch_host(bool enabled) {
  static const at::CallbackHandle watcher =
      at::addGlobalCallback(at::RecordFunctionCallback(check_operator)
                                .needsInputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
  enabled ? at::reenableCallback(watcher) : at::disableCallback(watcher);
}

}  // namespace sim
