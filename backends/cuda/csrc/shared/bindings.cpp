// The Python module. Buffers arrive as addresses, which the Python side has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops.h"

namespace py = pybind11;

namespace anyzero {
namespace {

template <class Rule>
void step_at(StreamHandle stream, const StepAddresses& addresses,
             const std::vector<typename Rule::Group>& groups) {
  step(stream, step_call(addresses), rules_for<Rule>(groups));
}

template <class Rule>
void narrow_step_at(StreamHandle stream, const StepAddresses& addresses,
                    const NarrowArguments& narrow,
                    const std::vector<typename Rule::Group>& groups) {
  narrow_step(stream, narrow_call(addresses, narrow), rules_for<Rule>(groups));
}

void norm_at(StreamHandle stream, Address values, int dtype, int64_t length, Address workspace,
             Address totals) {
  norm(stream, {at(values), Dtype(dtype), length, at<float>(workspace), at<float>(totals)});
}

void encode_at(StreamHandle stream, const CodecArguments& call, const NoiseArgument& noise) {
  encode(stream, codec_call(call), rounding_of(noise));
}

void decode_at(StreamHandle stream, const CodecArguments& call, float factor, bool adds) {
  decode(stream, codec_call(call), {factor, adds});
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace py::literals;
  // Numbers, because an enum's type could be registered by only one of the modules in a process.
  module.attr("DTYPES") =
      py::dict("float32"_a = int(Dtype::kFloat32), "bfloat16"_a = int(Dtype::kBFloat16),
               "float16"_a = int(Dtype::kFloat16));
  module.attr("NORM_WORKSPACE_FLOATS") = kNormWorkspaceFloats;
  for_each_rule([&](auto rule) {
    module.def(rule.kName, step_at<decltype(rule)>, py::call_guard<py::gil_scoped_release>());
    module.def((std::string("narrow_") + rule.kName).c_str(), narrow_step_at<decltype(rule)>,
               py::call_guard<py::gil_scoped_release>());
  });
  module.def("norm", norm_at, py::call_guard<py::gil_scoped_release>());
  module.def("encode", encode_at, py::call_guard<py::gil_scoped_release>());
  module.def("decode", decode_at, py::call_guard<py::gil_scoped_release>());
}

}  // namespace anyzero
