// All that is CUDA's own: how a thread finds its place, and how work is launched.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "shared/launch.h"

namespace anyzero {
namespace {

struct Thread {
  ANYZERO_DEVICE int64_t block() const { return blockIdx.x; }
  ANYZERO_DEVICE int index() const { return threadIdx.x; }
  ANYZERO_DEVICE void barrier() const { __syncthreads(); }
  ANYZERO_DEVICE Tally* shared_tallies() const {
    __shared__ Tally tallies[kBlockThreads];
    return tallies;
  }
  ANYZERO_DEVICE static float sqrt(float x) { return sqrtf(x); }
  ANYZERO_DEVICE static float expm1(float x) { return expm1f(x); }
};

// Without __grid_constant__, each thread copies the groups in order to index them. GPUs before
// sm_70, which nvcc 12 still builds for, have no such thing.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define ANYZERO_IN_PLACE
#else
#define ANYZERO_IN_PLACE __grid_constant__
#endif

template <class Work>
__global__ void __launch_bounds__(kBlockThreads) run(const ANYZERO_IN_PLACE Work work) {
  work(Thread());
}

struct Stream {
  using Half = __half;

  StreamHandle handle;

  template <class Work>
  void launch(int64_t blocks, Work work) const {
    void* arguments[] = {&work};
    const cudaError_t status = cudaLaunchKernel(run<Work>, dim3(blocks), dim3(kBlockThreads),
                                                arguments, 0, cudaStream_t(handle));
    if (status != cudaSuccess) {
      throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " +
                               cudaGetErrorString(status));
    }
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
