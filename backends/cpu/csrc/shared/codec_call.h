// The block codec's arguments, as Python passes them and as kernels take them.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "codec_math.h"
#include "step_call.h"

namespace anyzero {

constexpr int kScaleBytes = sizeof(float);

// Both pointers are to the device's memory. A record is a block's codes, then its scale.
struct CodecCall {
  void* values;
  uint8_t* records;
  Dtype dtype;
  int64_t length;
  int code;  // an index into AnyCode
  int block_size;
};

struct Rounding {
  bool is_stochastic;
  uint32_t key, offset;
};

struct Decoding {
  float factor;
  bool adds;
};

// What `anyzero.hal.ops.codec_arguments` returns, and a `Noise` or None.
using CodecArguments = std::tuple<Address, Address, int, int64_t, int, int>;
using NoiseArgument = std::optional<std::tuple<uint32_t, uint32_t>>;

inline CodecCall codec_call(const CodecArguments& arguments) {
  const auto [values, records, dtype, length, code, block_size] = arguments;
  return {at(values), at<uint8_t>(records), Dtype(dtype), length, code, block_size};
}

inline Rounding rounding_of(const NoiseArgument& noise) {
  return noise ? Rounding{true, std::get<0>(*noise), std::get<1>(*noise)} : Rounding{};
}

template <class Code>
static ANYZERO_MATH int64_t record_bytes(int block_size) {
  return block_size / 8 * Code::kBits + kScaleBytes;
}

// Calls body with a value of the type that AnyCode has at that index.
template <class Body, class... Codes>
void with_code(int wanted, Body body, std::variant<Codes...>) {
  int index = 0;
  ((index++ == wanted ? body(Codes()) : void()), ...);
}

template <class Body>
void with_code(int wanted, Body body) {
  with_code(wanted, body, AnyCode());
}

}  // namespace anyzero
