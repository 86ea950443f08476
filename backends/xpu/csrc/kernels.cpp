// All that is SYCL's own: how a work-item finds its place, and how work is submitted.
#include <sycl/sycl.hpp>

#include "shared/launch.h"

namespace anyzero {
namespace {

struct Thread {
  sycl::nd_item<1> item;
  Tally* tallies;

  int64_t block() const { return item.get_group(0); }
  int index() const { return item.get_local_id(0); }
  void barrier() const { sycl::group_barrier(item.get_group()); }
  Tally* shared_tallies() const { return tallies; }
  static float sqrt(float x) { return sycl::sqrt(x); }
  static float expm1(float x) { return sycl::expm1(x); }
};

struct Stream {
  using Half = sycl::half;

  StreamHandle handle;

  template <class Work>
  void launch(int64_t blocks, const Work& work) const {
    reinterpret_cast<sycl::queue*>(handle)->submit([&](sycl::handler& handler) {
      const sycl::local_accessor<Tally> tallies(kBlockThreads, handler);
      const sycl::nd_range<1> range(blocks * kBlockThreads, kBlockThreads);
      handler.parallel_for(range, [=](sycl::nd_item<1> item) { work(Thread{item, &tallies[0]}); });
    });
  }
};

}  // namespace

void step(StreamHandle stream, const StepCall& call, const std::vector<AnyRule>& groups) {
  launch_step(Stream{stream}, call, groups);
}

void narrow_step(StreamHandle stream, const NarrowCall& call, const std::vector<AnyRule>& groups) {
  launch_narrow_step(Stream{stream}, call, groups);
}

void norm(StreamHandle stream, const NormCall& call) { launch_norm(Stream{stream}, call); }

void encode(StreamHandle stream, const CodecCall& call, Rounding rounding) {
  launch_codec<EncodeWork>(Stream{stream}, call, rounding);
}

void decode(StreamHandle stream, const CodecCall& call, Decoding decoding) {
  launch_codec<DecodeWork>(Stream{stream}, call, decoding);
}

}  // namespace anyzero
