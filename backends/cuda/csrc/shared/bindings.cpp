// The Python module. Buffers arrive as addresses, which the Python side has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "ops.h"

namespace py = pybind11;

namespace anyzero {
namespace {

using Address = uintptr_t;
using GroupFields = std::tuple<double, double, double, double, double, bool, bool>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void adam_at(StreamHandle stream, Address master, Address mean, Address square, Address gradient,
             int gradient_dtype, Address weights, int weights_dtype, int64_t offset, int64_t length,
             Address segments, Address steps, int64_t segment_count, Address scale, Address skip,
             const std::vector<GroupFields>& fields) {
  std::vector<AdamGroup> groups;
  for (const auto& [lr, beta1, beta2, eps, decay, decoupled, correction] : fields) {
    groups.push_back({lr, beta1, beta2, eps, decay, decoupled, correction});
  }
  adam(stream,
       {at<float>(master), at<float>(mean), at<float>(square), at(gradient), Dtype(gradient_dtype),
        at(weights), Dtype(weights_dtype), offset, length, at<Segment>(segments),
        at<int32_t>(steps), segment_count, at<float>(scale), at<uint8_t>(skip)},
       groups);
}

void norm_at(StreamHandle stream, Address values, int dtype, int64_t length, Address workspace,
             Address totals) {
  norm(stream, {at(values), Dtype(dtype), length, at<float>(workspace), at<float>(totals)});
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace py::literals;
  // Numbers, because an enum's type could be registered by only one of the modules in a process.
  module.attr("DTYPES") =
      py::dict("float32"_a = int(Dtype::kFloat32), "bfloat16"_a = int(Dtype::kBFloat16),
               "float16"_a = int(Dtype::kFloat16));
  module.attr("NORM_WORKSPACE_FLOATS") = kNormWorkspaceFloats;
  module.def("adam", adam_at, py::call_guard<py::gil_scoped_release>());
  module.def("norm", norm_at, py::call_guard<py::gil_scoped_release>());
}

}  // namespace anyzero
