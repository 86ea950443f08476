// How the narrow step rounds, for any backend's kernels. Math is as in codec_math.h.
#pragma once

#include <type_traits>

#include "codec_math.h"

namespace anyzero {

// How many values of 8-bit state share a scale, and the length of their record.
constexpr int kStateBlock = 32;
constexpr int kStateRecordBytes = kStateBlock + sizeof(float);

// The 8-bit code of a rule's state. Squares need the wider range.
template <class Rule, int kIndex>
using StateCode =
    std::conditional_t<std::is_same_v<Rule, Adagrad> || (std::is_same_v<Rule, Adam> && kIndex == 1),
                       Fp8E5M2, Fp8E4M3>;

// One hash serves an element's master and its state. Each takes its noise from a word's top bits.
template <class Words>
static ANYZERO_MATH Words master_noise(Words word) {
  return word << 16;
}

template <class Words>
static ANYZERO_MATH Words state_noise(Words word, int index) {
  return index == 0 ? word : word * 0x2c1b3c6du;
}

// To round at random is to add noise below the last bit that is kept, and to cut there.
template <int kMantissaBits, class Math, class Floats, class Words>
ANYZERO_MATH Words with_noise(Floats x, Words noise) {
  return Math::bits(x) + (noise >> (9 + kMantissaBits));
}

// Subnormals are evenly spaced, so they are moved to the octave below the normal magnitudes.
template <class Floats>
static ANYZERO_MATH Floats lift_subnormals(Floats size, float smallest_normal) {
  const Floats lifted = size * 0.5f + smallest_normal / 2;
  return lifted > size ? lifted : size;
}

template <class Math, class Floats, class Words>
ANYZERO_MATH Floats round_to_bf16(Floats x, Words noise) {
  return Math::floats((x == x ? with_noise<7, Math>(x, noise) : Math::bits(x)) & ~0xffffu);
}

template <class Math, class Floats, class Words>
ANYZERO_MATH Floats round_to_fp16(Floats x, Words noise) {
  constexpr float kSmallestNormal = 0x1p-14f;
  const Floats size = lift_subnormals(Math::floats(magnitude_bits<Math>(x)), kSmallestNormal);
  const Floats cut = Math::floats(with_noise<10, Math>(size, noise) & ~0x1fffu);
  const Floats lowered = cut + cut - kSmallestNormal;
  return x == x ? with_sign_of<Math>(x, lowered < cut ? lowered : cut) : x;
}

// The bits of a block's scale and of its inverse.
struct StateScale {
  uint32_t scale, inverse;
};

// A power of two, so that a value which has not changed is not rounded again. It puts the largest
// magnitude in the highest octave whose top is a code. A block that is not finite gets NaN.
template <class Code>
static ANYZERO_MATH StateScale state_scale(uint32_t peak_bits) {
  constexpr uint32_t kTop = std::is_same_v<Code, Fp8E5M2> ? 15 : 8;
  constexpr uint32_t kLowest = 17;  // times any code, it is still a normal number
  constexpr uint32_t kNan = 0x7fc00000u;
  if (peak_bits >= 0x7f800000u) return {kNan, kNan};
  const uint32_t ceiling = (peak_bits + 0x7fffffu) >> 23;
  const uint32_t exponent = ceiling > kLowest + kTop ? ceiling - kTop : kLowest;
  return {exponent << 23, (254 - exponent) << 23};
}

// The code is in the lowest byte. The step divides by a square's root, so a square that is not
// zero never goes below the smallest normal code.
template <class Code, class Math, class Floats, class Words>
ANYZERO_MATH Words encode_state(Floats x, float inverse, Words noise) {
  constexpr int kMantissaBits = 23 - Code::kShift;
  const auto code_of = [&](Floats size) {
    const Words cut = with_noise<kMantissaBits, Math>(size, noise) >> Code::kShift;
    return cut - ((127 - Code::kBias) << kMantissaBits);
  };
  if constexpr (std::is_same_v<Code, Fp8E5M2>) {
    const Floats size = x * inverse;
    return x > 0.0f ? code_of(size > Code::kSmallestNormal ? size : Code::kSmallestNormal)
                    : Words{};
  } else {
    const Floats size = Math::floats(magnitude_bits<Math>(x)) * inverse;
    return code_of(lift_subnormals(size, Code::kSmallestNormal)) | (Math::bits(x) >> 24 & 0x80u);
  }
}

// The codec's value, before the scale. A square has no sign and is not subnormal, which is quicker.
template <class Code, class Math, class Words>
ANYZERO_MATH auto decode_state(Words code) {
  if constexpr (std::is_same_v<Code, Fp8E5M2>) {
    return Math::floats(code << Code::kShift) * 0x1p112f;
  } else {
    return Code::template decode<Math>(code);
  }
}

}  // namespace anyzero
