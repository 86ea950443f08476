// The block codec's arithmetic, for any backend's kernels. Nothing is vendor-specific.
//
// It works on one value or on a vector of them. Math has the two types, Floats and Words, and the
// casts between them that keep the bits, `bits` and `floats`. Declare it in an unnamed namespace.
//
// A kind of code has:
//   kBits, kLargest
//   encode(x, inverse, dither)   the code of x, given inverse_of(the block's scale)
//   decode(code)                 its value, which is then multiplied by the scale
#pragma once

#include <cstdint>
#include <variant>

#include "step_math.h"

namespace anyzero {

constexpr uint32_t kSignBit = 0x80000000u;

// A float's spacing is 1 here. So adding this rounds to an integer, which lands in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000u;

// 32 random bits, which depend only on the key and the value's position.
template <class Words>
static ANYZERO_MATH Words noise_at(Words position, uint32_t key) {
  Words word = position * 0x9e3779b9u ^ key;
  word = (word ^ word >> 16) * 0x7feb352du;
  word = (word ^ word >> 15) * 0x846ca68bu;
  return word ^ word >> 16;
}

// Uniform between -0.5 and 0.5, from the noise's low 15 bits. It makes rounding stochastic.
template <class Math>
ANYZERO_MATH typename Math::Floats dither_of(typename Math::Words noise) {
  return Math::floats((noise & 0x7fffu) << 8 | 0x3f800080u) - 1.5f;
}

// As integers, magnitudes keep their order, with infinity above them and NaN above that.
template <class Math>
ANYZERO_MATH typename Math::Words magnitude_bits(typename Math::Floats x) {
  return Math::bits(x) & ~kSignBit;
}

// From a block's largest magnitude. An infinity or a NaN stays one.
template <class Code>
static ANYZERO_MATH float scale_of(float peak) {
  constexpr float kHighest = 0x1.ffffep127f;  // so that decoding cannot overflow
  const float scale = (peak > kHighest && peak < INFINITY ? kHighest : peak) / Code::kLargest;
  return scale < 0x1p-126f ? 0.0f : scale;
}

static ANYZERO_MATH float inverse_of(float scale) { return scale == 0 ? 0.0f : 1 / scale; }

// What stands for the peak when signs are rounded to the nearest. The sum may have overflowed.
static ANYZERO_MATH float mean_magnitude(float sum, float nonzero_count, float peak) {
  const float mean = sum / nonzero_count;
  return mean < peak ? mean : peak;
}

// An infinity times the inverse of its scale is a NaN, which this makes the largest code.
template <class Math, class Floats>
ANYZERO_MATH Floats scaled_magnitude(Floats x, float inverse, float largest) {
  const Floats magnitude = Math::floats(magnitude_bits<Math>(x)) * inverse;
  return magnitude < largest ? magnitude : largest;
}

template <class Math, class Floats>
ANYZERO_MATH Floats with_sign_of(Floats x, Floats magnitude) {
  return Math::floats(Math::bits(magnitude) | (Math::bits(x) & kSignBit));
}

// Two's complement, and symmetric: the most negative integer is not used.
template <int kWidth>
struct IntegerCode {
  static constexpr int kBits = kWidth;
  static constexpr uint32_t kSign = 1u << (kBits - 1);
  static constexpr float kLargest = kSign - 1;

  template <class Math, class Floats>
  static ANYZERO_MATH auto encode(Floats x, float inverse, Floats dither) {
    const Floats scaled = with_sign_of<Math>(x, scaled_magnitude<Math>(x, inverse, kLargest));
    return Math::bits(scaled + dither + kRounder) & (2 * kSign - 1);
  }

  template <class Math, class Words>
  static ANYZERO_MATH auto decode(Words code) {
    return Math::floats(code ^ (kRounderBits | kSign)) - (kRounder + kSign);
  }
};

// 1 stands for -1, and 0 for +1.
struct SignCode {
  static constexpr int kBits = 1;
  static constexpr float kLargest = 1;

  template <class Math, class Floats>
  static ANYZERO_MATH auto encode(Floats x, float inverse, Floats dither) {
    const Floats scaled = with_sign_of<Math>(x, scaled_magnitude<Math>(x, inverse, kLargest));
    return Math::bits(scaled + (dither + dither)) >> 31;
  }

  template <class Math, class Words>
  static ANYZERO_MATH auto decode(Words code) {
    return Math::floats(code << 31 | 0x3f800000u);
  }
};

// A sign, an exponent and a mantissa, with subnormals. No code stands for infinity or NaN.
template <int kExponentBits, int kMantissaBits, int kTwiceLargest>
struct FloatCode {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr float kLargest = kTwiceLargest / 2.0f;
  static constexpr uint32_t kSign = 1u << (kBits - 1);
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kBias = (1u << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSmallestNormalBits = (128 - kBias) << 23;
  static constexpr float kSmallestNormal = 2.0f / (1u << kBias);

  template <class Math, class Floats>
  static ANYZERO_MATH auto encode(Floats x, float inverse, Floats dither) {
    const Floats magnitude = scaled_magnitude<Math>(x, inverse, kLargest);
    const Floats normal = magnitude > kSmallestNormal ? magnitude : kSmallestNormal;
    const auto power = Math::bits(normal) & 0x7f800000u;
    const Floats inverse_spacing = Math::floats(((254u + kMantissaBits) << 23) - power);
    const auto steps = Math::bits(magnitude * inverse_spacing + dither + kRounder) - kRounderBits;
    return (((power - kSmallestNormalBits) >> kShift) + steps) | Math::bits(x) >> 31 << (kBits - 1);
  }

  template <class Math, class Words>
  static ANYZERO_MATH auto decode(Words code) {
    const auto normal = Math::floats(((code & (kSign - 1)) << kShift) + ((127 - kBias) << 23));
    const auto subnormal = normal + normal - kSmallestNormal;  // the smaller, only if it is one
    const auto magnitude = subnormal < normal ? subnormal : normal;
    return Math::floats(Math::bits(magnitude) | (code & kSign) << (32 - kBits));
  }
};

using Fp8E4M3 = FloatCode<4, 3, 2 * 448>;
using Fp8E5M2 = FloatCode<5, 2, 2 * 57344>;

// In the order of `ELEMENTS` in anyzero/hal/ops/codec.py.
using AnyCode = std::variant<IntegerCode<8>, IntegerCode<4>, SignCode, Fp8E4M3, Fp8E5M2,
                             FloatCode<3, 2, 2 * 28>, FloatCode<2, 3, 15>, FloatCode<2, 1, 2 * 6>,
                             FloatCode<4, 7, 2 * 510>>;

}  // namespace anyzero
