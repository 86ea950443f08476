// The Python module. Buffers arrive as addresses, which the Python side has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "ops.h"
#include "simd_paths.h"

#ifdef __linux__
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "channel.h"
#endif

namespace py = pybind11;

namespace anyzero {
namespace {

using Address = uintptr_t;
using GroupFields = std::tuple<double, double, double, double, double, bool, bool>;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

template <class T = char>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind_kernels(py::module_& module) {
  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBFloat16)
      .value("float16", Dtype::kFloat16);
  py::class_<Kernels>(module, "Kernels").def_readonly("name", &Kernels::name);
  module.def("usable_paths", usable_paths, py::return_value_policy::reference);

  module.def(
      "adam",
      [](const Kernels& kernels, int threads, Address master, Address mean, Address square,
         Address gradient, Dtype gradient_dtype, Address weights, Dtype weights_dtype,
         int64_t offset, int64_t length, Address segments, Address steps, size_t segment_count,
         Address scale, Address skip, const std::vector<GroupFields>& fields) {
        std::vector<AdamGroup> groups;
        for (const auto& [lr, beta1, beta2, eps, decay, decoupled, correction] : fields) {
          groups.push_back({lr, beta1, beta2, eps, decay, decoupled, correction});
        }
        const AdamBuffers buffers = {at<float>(master), at<float>(mean), at<float>(square),
                                     at(gradient),      gradient_dtype,  at(weights),
                                     weights_dtype};
        const StepControl control = {at<Segment>(segments), at<int32_t>(steps), segment_count,
                                     *at<float>(scale), *at(skip) != 0};
        adam_step(kernels, threads, buffers, offset, length, control, groups);
      },
      ReleaseGil());

  module.def(
      "norm",
      [](const Kernels& kernels, int threads, Address values, Dtype dtype, size_t length,
         Address totals) {
        const Norm result = norm(kernels, threads, at(values), dtype, length);
        at<float>(totals)[0] += result.squares;
        at<float>(totals)[1] += !result.finite;
      },
      ReleaseGil());
}

#ifdef __linux__

void raise_pending_signal() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void bind_linux(py::module_& module) {
  module.def("advise_huge_pages", [](Address start, size_t bytes) {
    const Address page = getpagesize(), first = (start + page - 1) / page * page;
    if (first < start + bytes)
      madvise(at(first), (start + bytes - first) / page * page, MADV_HUGEPAGE);
  });

  // Pythons built against an old C library, as conda's are, have no os.memfd_create.
  module.def("memfd_create", [](const char* name) {
    const long fd = syscall(SYS_memfd_create, name, MFD_CLOEXEC);
    if (fd >= 0) return fd;
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  });

  py::register_exception<PeerError>(module, "PeerError", PyExc_RuntimeError);
  py::class_<Channel>(module, "Channel")
      .def_static("file_bytes", &Mailboxes::file_bytes)
      .def(py::init([](const Kernels& kernels, int fd, int rank, int ranks, double spin_seconds,
                       double timeout_seconds) {
        const Patience patience = {spin_seconds, timeout_seconds, raise_pending_signal};
        return new Channel(kernels, fd, rank, ranks, patience);
      }))
      .def(
          "all_gather",
          [](Channel& channel, Address whole, Address shard, size_t shard_bytes) {
            channel.all_gather(at(whole), at(shard), shard_bytes);
          },
          ReleaseGil())
      .def(
          "reduce_scatter",
          [](Channel& channel, Address shard, Address whole, size_t shard_length, Dtype dtype) {
            channel.reduce_scatter(at(shard), at(whole), shard_length, dtype);
          },
          ReleaseGil())
      .def(
          "all_reduce",
          [](Channel& channel, Address values, size_t length, Dtype dtype) {
            channel.all_reduce(at(values), length, dtype);
          },
          ReleaseGil())
      .def(
          "broadcast",
          [](Channel& channel, Address values, size_t bytes, int source) {
            channel.broadcast(at(values), bytes, source);
          },
          ReleaseGil())
      .def("close", &Channel::close, ReleaseGil());
}

#endif

}  // namespace
}  // namespace anyzero

PYBIND11_MODULE(_native, module) {
  anyzero::bind_kernels(module);
#ifdef __linux__
  anyzero::bind_linux(module);
#endif
}
