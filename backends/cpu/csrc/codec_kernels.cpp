// CMake compiles this file once for each SIMD path, naming the result in ANYZERO_CODEC.
#include "codec.h"
#include "codec_lanes.h"

namespace anyzero {
namespace {

// The scales of several blocks are found first, so that their slow divisions overlap.
constexpr size_t kBlocksAtOnce = 8;

template <class T>
float peak_of(const T* block, size_t size) {
  Words peak = {};
  for (size_t run = 0; run < size; run += kRun) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < kRun; lane += kLanes) {
      peak = greater(peak, magnitude_bits<VectorBits>(load(block + run + lane)));
    }
  }
  const uint32_t bits = greatest_lane(peak);
  return read<float>(&bits);
}

template <class T>
float mean_magnitude_of(const T* block, size_t size, float peak) {
  Floats sum = {}, count = {};
  for (size_t at = 0; at < size; at += kLanes) {
    const Floats magnitude = Floats(magnitude_bits<VectorBits>(load(block + at)));
    sum += magnitude;
    count = magnitude == 0 ? count : count + 1;
  }
  return mean_magnitude(sum_of_lanes(sum), sum_of_lanes(count), peak);
}

template <class Code, class T>
void encode_block(const T* block, uint8_t* record, size_t size, float inverse, Rounding rounding) {
  for (size_t run = 0; run < size; run += kRun) {
    for (size_t at = 0; at < kRun; at += 64 / sizeof(T)) prefetch_after(block + run + at + 512);
    pack_run<Code::kBits>(record + run / 8 * Code::kBits, [&](size_t lane) {
      Floats dither = {};
      if (rounding.is_stochastic) {
        const Words position = lane_numbers() + uint32_t(rounding.offset + run + lane);
        dither = dither_of<VectorBits>(noise_at(position, rounding.key));
      }
      return Code::template encode<VectorBits>(load(block + run + lane), inverse, dither);
    });
  }
}

template <class Code, class T>
__attribute__((flatten)) void encode_blocks(const CodecCall call, const Rounding rounding,
                                            size_t begin, size_t end) {
  const T* const values = static_cast<const T*>(call.values);
  const size_t size = call.block_size, bytes = record_bytes<Code>(call.block_size);
  for (; begin < end; begin += kBlocksAtOnce) {
    const size_t count = end - begin < kBlocksAtOnce ? end - begin : kBlocksAtOnce;
    float scales[kBlocksAtOnce], inverses[kBlocksAtOnce];
    for (size_t index = 0; index < count; ++index) {
      const T* const block = values + (begin + index) * size;
      float peak = peak_of(block, size);
      if (Code::kBits == 1 && !rounding.is_stochastic) peak = mean_magnitude_of(block, size, peak);
      scales[index] = scale_of<Code>(peak);
      inverses[index] = inverse_of(scales[index]);
    }
    for (size_t index = 0; index < count; ++index) {
      const size_t start = (begin + index) * size;
      uint8_t* const record = call.records + (begin + index) * bytes;
      const Rounding here = {rounding.is_stochastic, rounding.key,
                             uint32_t(rounding.offset + start)};
      encode_block<Code>(values + start, record, size, inverses[index], here);
      write(record + bytes - kScaleBytes, scales[index]);  // last, since packing runs over into it
    }
  }
}

template <class Code, class T>
__attribute__((flatten)) void decode_blocks(const CodecCall call, const Decoding decoding,
                                            size_t begin, size_t end) {
  const size_t size = call.block_size, bytes = record_bytes<Code>(call.block_size);
  for (; begin < end; ++begin) {
    const uint8_t* const record = call.records + begin * bytes;
    const float scale = read<float>(record + bytes - kScaleBytes) * decoding.factor;
    for (size_t run = 0; run < size; run += kRun) {
      const uint8_t* const codes = record + run / 8 * Code::kBits;
      T* const values = static_cast<T*>(call.values) + begin * size + run;
      prefetch_after(codes);
      for (size_t at = 0; at < kRun; at += 64 / sizeof(T)) prefetch_after(values + at);
#pragma GCC unroll 2
      for (size_t lane = 0; lane < kRun; lane += kLanes) {
        Floats value = Code::template decode<VectorBits>(unpack<Code::kBits>(codes, lane)) * scale;
        if (decoding.adds) value += load(values + lane);
        store(values + lane, value);
      }
    }
  }
}

// Calls body with a value of the call's kind of code, and one of its element type.
template <class Body>
void with_types(const CodecCall& call, Body body) {
  with_code(call.code,
            [&](auto code) { with_type(call.dtype, [&](auto element) { body(code, element); }); });
}

void encode_range(const CodecCall& call, Rounding rounding, size_t begin, size_t end) {
  with_types(call, [&](auto code, auto element) {
    encode_blocks<decltype(code), decltype(element)>(call, rounding, begin, end);
  });
}

void decode_range(const CodecCall& call, Decoding decoding, size_t begin, size_t end) {
  with_types(call, [&](auto code, auto element) {
    decode_blocks<decltype(code), decltype(element)>(call, decoding, begin, end);
  });
}

}  // namespace

const CodecKernels ANYZERO_CODEC = {encode_range, decode_range};

}  // namespace anyzero
