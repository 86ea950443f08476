// A vector of floats as wide as the compiler's flags allow, and its loads and stores.
// All of it has internal linkage, because each SIMD path compiles its own copy.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "prefetch.h"
#include "shared/step_call.h"

namespace anyzero {
namespace {

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;  // SSE2, NEON and their like
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Calls body with a value of the element type that `dtype` names.
template <class Body>
auto with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  if (dtype == Dtype::kFloat16) return body(Float16{});
  return body(float{});
}

template <class Vector>
inline Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
inline void write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class Mask>
inline Words select(Mask mask, Words yes, Words no) {
  return (Words(mask) & yes) | (~Words(mask) & no);
}

#if defined(__AVX512F__)
// One instruction, where GCC's own conversion takes five.
inline HalfWords narrow(Words words) { return HalfWords(_mm512_cvtepi32_epi16(__m512i(words))); }
#else
inline HalfWords narrow(Words words) { return __builtin_convertvector(words, HalfWords); }
#endif

#if defined(__AVX512F__)

inline Words widen(HalfWords halves) { return Words(_mm512_cvtepu16_epi32(__m256i(halves))); }
inline Floats root(Floats x) { return _mm512_sqrt_ps(x); }
inline Floats from_fp16(HalfWords x) { return _mm512_cvtph_ps(__m256i(x)); }
inline HalfWords to_fp16(Floats x) {
  return HalfWords(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__AVX2__)

inline Words widen(HalfWords halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }
inline Floats root(Floats x) { return _mm256_sqrt_ps(x); }
inline Floats from_fp16(HalfWords x) { return _mm256_cvtph_ps(__m128i(x)); }
inline HalfWords to_fp16(Floats x) {
  return HalfWords(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

inline Words widen(HalfWords halves) { return __builtin_convertvector(halves, Words); }

inline Floats root(Floats x) {
  for (size_t lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

inline Floats from_fp16(HalfWords x) {
  const Words bits = widen(x), magnitude = bits & 0x7fffu;
  const Words normal = (magnitude << 13) + (112u << 23);  // the exponent biases differ by 112
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = select(magnitude < 0x0400u, subnormal, normal);
  return Floats(select(magnitude < 0x7c00u, finite, normal | 0x7f800000u) | (bits & 0x8000u) << 16);
}

inline HalfWords to_fp16(Floats x) {
  const Words bits = Words(x), magnitude = bits & 0x7fffffffu;
  const Words normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  // A float's spacing just above one half is 2^-24, a subnormal's, so the addition does the
  // rounding.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000u;
  const Words finite = select(magnitude < (113u << 23), subnormal, normal);
  const Words beyond = (Words(x != x) & 0x0200u) | 0x7c00u;
  return narrow(select(magnitude < (143u << 23), finite, beyond) | (bits >> 16 & 0x8000u));
}

#endif

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const Float16* from) { return from_fp16(read<HalfWords>(from)); }
inline Floats load(const BFloat16* from) { return Floats(widen(read<HalfWords>(from)) << 16); }

inline void store(float* to, Floats x) { write(to, x); }
inline void store(Float16* to, Floats x) { write(to, to_fp16(x)); }
inline void store(BFloat16* to, Floats x) {
  const Words bits = Words(x), nearest_even = bits + 0x7fffu + (bits >> 16 & 1u);
  write(to, narrow(select(x == x, nearest_even, bits | 0x00400000u) >> 16));
}

// A last, partial vector goes through a padded copy, so it gets exactly the arithmetic of the rest.
template <class T>
inline Floats load(const T* from, size_t count) {
  prefetch_after(from);
  if (count == kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
inline void store(T* to, Floats x, size_t count) {
  prefetch_after(to);
  if (count == kLanes) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls body(index, count) for each vector of [begin, end).
template <class Body>
__attribute__((flatten)) inline void for_each_vector(size_t begin, size_t end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, end - begin);
}

}  // namespace
}  // namespace anyzero
