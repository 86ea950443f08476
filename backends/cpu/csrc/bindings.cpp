// The Python module. Buffers arrive as addresses, which the Python side has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "codec.h"
#include "file_io.h"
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

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

void bind_kernels(py::module_& module) {
  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBFloat16)
      .value("float16", Dtype::kFloat16);
  py::class_<Kernels>(module, "Kernels").def_readonly("name", &Kernels::name);
  module.def("usable_paths", usable_paths, py::return_value_policy::reference);

  for_each_rule([&](auto rule) {
    using Rule = decltype(rule);
    module.def(
        Rule::kName,
        [](const Kernels& kernels, int threads, const StepAddresses& addresses,
           const std::vector<typename Rule::Group>& groups) {
          step(kernels, threads, step_call(addresses), rules_for<Rule>(groups));
        },
        ReleaseGil());
    module.def((std::string("narrow_") + Rule::kName).c_str(),
               [](const Kernels& kernels, int threads, const StepAddresses& addresses,
                  const NarrowArguments& narrow, const std::vector<typename Rule::Group>& groups) {
                 narrow_step(kernels, threads, narrow_call(addresses, narrow),
                             rules_for<Rule>(groups));
               },
               ReleaseGil());
  });

  module.def(
      "norm",
      [](const Kernels& kernels, int threads, Address values, Dtype dtype, size_t length,
         Address totals) {
        const Norm result = norm(kernels, threads, at(values), dtype, length);
        at<float>(totals)[0] += result.squares;
        at<float>(totals)[1] += !result.finite;
      },
      ReleaseGil());

  module.def(
      "sum",
      [](const Kernels& kernels, int threads, Dtype dtype, Address output,
         const std::vector<Address>& addresses, size_t length) {
        std::vector<const char*> terms;
        for (const Address address : addresses) terms.push_back(at(address));
        sum(kernels, threads, at(output), terms, dtype, length);
      },
      ReleaseGil());
}

void bind_codec(py::module_& module) {
  module.def(
      "encode",
      [](const Kernels& kernels, int threads, const CodecArguments& call, NoiseArgument noise) {
        encode(kernels, threads, codec_call(call), rounding_of(noise));
      },
      ReleaseGil());

  module.def(
      "decode",
      [](const Kernels& kernels, int threads, const CodecArguments& call, float factor, bool adds) {
        decode(kernels, threads, codec_call(call), {factor, adds});
      },
      ReleaseGil());
}

// Members die last to first, so the transfer ends before what it uses is let go.
struct OwningTransfer {
  py::object owner;
  Transfer transfer;

  int wait() {
    // At exit, Python unwinds a daemon thread that takes the GIL back. A destructor would abort.
    PyThreadState* const thread = PyEval_SaveThread();
    const int outcome = transfer.wait();
    PyEval_RestoreThread(thread);
    owner = py::none();
    return outcome;
  }
};

void bind_files(py::module_& module) {
  py::class_<OwningTransfer>(module, "Transfer")
      .def(py::init([](py::object owner, bool is_write, int buffered_fd, int direct_fd,
                       int64_t offset, Address memory, size_t bytes) {
        const FileRequest request = {is_write, buffered_fd, direct_fd, offset, at(memory), bytes};
        return new OwningTransfer{owner, Transfer(request)};
      }))
      .def("wait", &OwningTransfer::wait);
}

#ifdef __linux__

void raise_pending_signal() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

[[noreturn]] void raise_errno() {
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

void bind_linux(py::module_& module) {
  module.def("advise_huge_pages", [](Address start, size_t bytes) {
    const Address page = getpagesize(), first = (start + page - 1) / page * page;
    if (first < start + bytes)
      madvise(at(first), (start + bytes - first) / page * page, MADV_HUGEPAGE);
  });

  module.def("drop_private_pages", [](Address start, size_t bytes) {
    if (madvise(at(start), bytes, MADV_DONTNEED) != 0) raise_errno();
  });

  // Pythons built against an old C library, as conda's are, have no os.memfd_create.
  module.def("memfd_create", [](const char* name) {
    const long fd = syscall(SYS_memfd_create, name, MFD_CLOEXEC);
    if (fd < 0) raise_errno();
    return fd;
  });

  py::register_exception<PeerError>(module, "PeerError", PyExc_RuntimeError);
  py::class_<Channel>(module, "Channel")
      .def_static("file_bytes", &Channel::file_bytes)
      .def(py::init([](const Kernels& kernels, int fd, int rank, int ranks, int first_rank,
                       double spin_seconds, double timeout_seconds) {
        const Patience patience = {spin_seconds, timeout_seconds, raise_pending_signal};
        return new Channel(kernels, fd, {rank, ranks, first_rank}, patience);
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
          "reduce_terms",
          [](Channel& channel, Address shard,
             const std::vector<std::tuple<size_t, size_t, Address, float>>& given,
             size_t shard_length, Dtype dtype) {
            std::vector<Term> terms;
            for (const auto& [start, count, values, factor] : given) {
              terms.push_back({start, count, at(values), factor});
            }
            const Norm norm = channel.reduce_terms(at(shard), terms, shard_length, dtype);
            return std::pair(norm.squares, double(!norm.finite));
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
      .def(
          "all_to_all",
          [](Channel& channel, Address output, Address input,
             const std::vector<size_t>& output_bytes, const std::vector<size_t>& input_bytes) {
            channel.all_to_all(at(output), at(input), output_bytes, input_bytes);
          },
          ReleaseGil())
      .def(
          "send",
          [](Channel& channel, int peer, Address message, size_t bytes) {
            channel.send(peer, at(message), bytes);
          },
          ReleaseGil())
      .def(
          "receive",
          [](Channel& channel, int peer, Address message, size_t bytes) {
            channel.receive(peer, at(message), bytes);
          },
          ReleaseGil())
      .def("close", &Channel::close, ReleaseGil());
}

#endif

}  // namespace
}  // namespace anyzero

PYBIND11_MODULE(_native, module) {
  anyzero::bind_kernels(module);
  anyzero::bind_codec(module);
  anyzero::bind_files(module);
#ifdef __linux__
  anyzero::bind_linux(module);
#endif
}
