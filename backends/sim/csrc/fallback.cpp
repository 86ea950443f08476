#include "fallback.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <optional>

#include "arguments.h"
#include "capture.h"
#include "copy.h"
#include "generator.h"
#include "host.h"
#include "launch.h"
#include "machine.h"
#include "transfers.h"

namespace sim {
namespace {

using torch::jit::Stack;

bool is_indices(const c10::Argument& argument) {
  return *argument.type() == *c10::ListType::ofOptionalTensors();
}

bool is_generator(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

c10::Device device_of(const Stack& arguments) {
  std::optional<c10::Device> device;
  for (const c10::IValue& value : arguments) {
    if (!device && value.isDevice() && value.toDevice().is_privateuseone())
      device = value.toDevice();
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!device && tensor.is_privateuseone()) device = tensor.device();
    });
  }
  return device && device->has_index() ? *device : current_device();
}

// CUDA accepts from the host only scalars and indices, and writes to neither.
void check_placement(const c10::FunctionSchema& schema, const Stack& arguments,
                     c10::Device device) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.device() == device) return;
      const bool is_scalar = tensor.dim() == 0 && !argument.alias_info();
      TORCH_CHECK(tensor.is_cpu() && (is_scalar || is_indices(argument)),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), "! (argument ", argument.name(), " of ",
                  schema.name(), ")");
    });
  }
}

// The host waits where it needs a value, or a shape that depends on values, or uploads indices.
bool makes_host_wait(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& declared = op.schema().arguments();
  if (const auto indices = std::ranges::find_if(declared, is_indices); indices != declared.end()) {
    bool waits = false;
    for_each_tensor(arguments[indices - declared.begin()], [&](const at::Tensor& index) {
      const bool is_mask = index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
      waits |= is_mask || index.is_cpu();
    });
    return waits;
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// Batch norm's schema does not admit that training updates the running statistics.
Access true_access(const c10::FunctionSchema& schema, const Stack& arguments, size_t position) {
  const c10::Argument& argument = schema.arguments()[position];
  if (schema.name() == "aten::native_batch_norm" && argument.name().starts_with("running_") &&
      arguments[schema.argumentIndexWithName("training").value()].toBool()) {
    return Access::kWrite;
  }
  return access_to(argument);
}

Stack host_arguments(Launch& launch, const c10::FunctionSchema& schema, const Stack& arguments) {
  Stack on_host;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const c10::Argument& argument = schema.arguments()[i];
    if (is_generator(argument)) {
      on_host.emplace_back(
          host_generator(value.toOptional<at::Generator>(), launch.stream().device()));
    } else if (value.isDevice()) {
      on_host.emplace_back(c10::Device(c10::kCPU));
    } else {
      on_host.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
        if (!tensor.is_cpu()) return launch.use(tensor, true_access(schema, arguments, i));
        check_host_access(span_of(tensor), Access::kRead, schema.name());
        return tensor;
      }));
    }
  }
  return on_host;
}

void call_cpu_kernel(const c10::OperatorHandle& op, Stack& stack, c10::Device device) {
  std::optional<BorrowedDefaultGenerator> generator;
  if (op.hasTag(at::Tag::nondeterministic_seeded) &&
      std::ranges::none_of(op.schema().arguments(), is_generator)) {
    generator.emplace(device);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// A graph goes on using the same memory, whatever becomes of the tensors that it was given.
Stack detached(Stack values) {
  for (c10::IValue& value : values) {
    value = map_tensors(value, [](const at::Tensor& tensor) { return tensor.tensor_data(); });
  }
  return values;
}

std::vector<at::Tensor> tensors_in(const Stack& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

void capture_call(const c10::OperatorHandle& op, const Stack& arguments, const Stack& results) {
  capture_step([op, arguments = detached(arguments), outputs = tensors_in(detached(results))] {
    Stack stack = arguments;
    run_on_device(op, &stack);
    const std::vector<at::Tensor> fresh = tensors_in(stack);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is_alias_of(fresh[i])) copy(outputs[i], fresh[i], /*non_blocking=*/true);
    }
  });
}

}  // namespace

void run_on_device(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = device_of(arguments);
  check_placement(schema, arguments, device);

  Launch launch(schema.name(), device);
  Stack values = host_arguments(launch, schema, arguments);
  if (makes_host_wait(op, arguments)) {
    synchronise(launch.stream());
    if (!op.hasTag(at::Tag::data_dependent_output)) launch.resume();
  }
  call_cpu_kernel(op, values, device);
  launch.adopt_written();
  for (c10::IValue& value : values) {
    value = map_tensors(value, [&](const at::Tensor& result) { return launch.adopt(result); });
  }
  if (launch.is_captured()) capture_call(op, arguments, values);
  std::ranges::move(values, std::back_inserter(*stack));
}

}  // namespace sim
