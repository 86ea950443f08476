// The block codec: its inner loops for each SIMD path, and the whole ops over them.
#pragma once

#include "kernels.h"
#include "shared/codec_call.h"

namespace anyzero {

// Single-threaded. Each works on the blocks [begin, end), which must be whole.
struct CodecKernels {
  void (*encode)(const CodecCall&, Rounding, size_t begin, size_t end);
  void (*decode)(const CodecCall&, Decoding, size_t begin, size_t end);
};

extern const CodecKernels portable_codec, avx2_codec, avx512_codec;

void encode(const Kernels&, int threads, const CodecCall&, Rounding);
void decode(const Kernels&, int threads, const CodecCall&, Decoding);

}  // namespace anyzero
