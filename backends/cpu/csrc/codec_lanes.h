// Vectors of the codec's codes: how they are packed into bytes, and unpacked.
// All of it has internal linkage, because each SIMD path compiles its own copy.
#pragma once

#include <type_traits>

#include "lanes.h"

namespace anyzero {
namespace {

struct VectorBits {
  using Floats = anyzero::Floats;
  using Words = anyzero::Words;
  static Words bits(Floats x) { return Words(x); }
  static Floats floats(Words x) { return Floats(x); }
};

// So many codes of any width fill whole bytes, and whole vectors.
constexpr size_t kRun = 32;

using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
using PairBytes = uint8_t __attribute__((vector_size(kLanes / 2)));
using Quads = uint64_t __attribute__((vector_size(2 * kLanes)));

inline Words lane_numbers() {
  constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Words>(kNumbers);
}

inline Words greater(Words a, Words b) { return a > b ? a : b; }

#if defined(__AVX512F__)

inline uint32_t greatest_lane(Words x) { return _mm512_reduce_max_epu32(__m512i(x)); }
inline float sum_of_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
inline uint32_t lowest_bits(Words x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)); }
inline Bytes lowest_bytes(Words x) { return Bytes(_mm512_cvtepi32_epi8(__m512i(x))); }
inline Words widen(Bytes x) { return Words(_mm512_cvtepu8_epi32(__m128i(x))); }
inline Pairs widen(PairBytes x) { return Pairs(_mm512_cvtepu8_epi64(_mm_loadu_si64(&x))); }

#elif defined(__AVX2__)

inline uint32_t greatest_lane(Words x) {
  x = greater(x, Words(_mm256_permute4x64_epi64(__m256i(x), 0x4e)));
  x = greater(x, Words(_mm256_shuffle_epi32(__m256i(x), 0x4e)));
  return greater(x, Words(_mm256_shuffle_epi32(__m256i(x), 0xb1)))[0];
}
inline float sum_of_lanes(Floats x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}
inline uint32_t lowest_bits(Words x) { return _mm256_movemask_ps(__m256(x << 31)); }
inline Bytes lowest_bytes(Words x) {
  const __m256i in_halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(in_halves, _mm256_set1_epi64x(4ll << 32));
  return read<Bytes>(&joined);
}
inline Words widen(Bytes x) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(&x))); }
inline Pairs widen(PairBytes x) {
  return Pairs(_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(read<int>(&x))));
}

#else

inline uint32_t greatest_lane(Words x) {
  uint32_t most = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) most = x[lane] > most ? x[lane] : most;
  return most;
}
inline float sum_of_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline uint32_t lowest_bits(Words x) { return x[0] | x[1] << 1 | x[2] << 2 | x[3] << 3; }
inline Bytes lowest_bytes(Words x) { return __builtin_convertvector(narrow(x), Bytes); }
inline Words widen(Bytes x) { return __builtin_convertvector(x, Words); }
inline Pairs widen(PairBytes x) { return __builtin_convertvector(x, Pairs); }

#endif

// Writes a run of codes, the first in the lowest bits of the first byte. code_at(lane) gives the
// vector that starts there. It may also overwrite the two bytes that follow.
template <int kBits, class CodeAt>
inline void pack_run(uint8_t* to, CodeAt code_at) {
  uint32_t signs = 0;
#pragma GCC unroll 8
  for (size_t lane = 0; lane < kRun; lane += kLanes) {
    const Words codes = code_at(lane);
    uint8_t* const bytes = to + lane * kBits / 8;
    if constexpr (kBits == 1) {
      signs |= lowest_bits(codes) << lane;
    } else if constexpr (kBits == 8) {
      write(bytes, lowest_bytes(codes));
    } else if constexpr (kBits == 4) {
      write(bytes, __builtin_convertvector(Pairs(codes) | Pairs(codes) >> 28, PairBytes));
    } else {
      constexpr uint64_t kEven = 0x0000ffff0000ffff;
      using Word = std::conditional_t<kBits <= 8, uint32_t, uint64_t>;
      Quads quads = Quads(narrow(codes));
      quads = (quads & kEven) | (quads & ~kEven) >> (16 - kBits);
      quads = (quads & 0xffffffff) | quads >> 32 << 2 * kBits;
#pragma GCC unroll 4
      for (size_t at = 0; at < kLanes / 4; ++at) write(bytes + at * kBits / 2, Word(quads[at]));
    }
  }
  if constexpr (kBits == 1) write(to, signs);
}

// The vector of codes that starts at that lane of a run. It may read two bytes past the run.
template <int kBits>
inline Words unpack(const uint8_t* run, size_t lane) {
  const uint8_t* const bytes = run + lane * kBits / 8;
  if constexpr (kBits == 1) {
    return (Words{} + (read<uint32_t>(run) >> lane)) >> lane_numbers() & 1;
  } else if constexpr (kBits == 8) {
    return widen(read<Bytes>(bytes));
  } else if constexpr (kBits == 4) {
    const Pairs pairs = widen(read<PairBytes>(bytes));
    return Words(pairs | pairs << 28) & 15;
  } else {
    constexpr uint64_t kPair = (1u << 2 * kBits) - 1, kEven = ((1u << kBits) - 1) * 0x100000001;
    using Word = std::conditional_t<kBits <= 8, uint32_t, uint64_t>;
    Quads quads = {};
#pragma GCC unroll 4
    for (size_t at = 0; at < kLanes / 4; ++at) quads[at] = read<Word>(bytes + at * kBits / 2);
    quads = (quads & kPair) | (quads >> 2 * kBits & kPair) << 32;
    return widen(HalfWords((quads & kEven) | (quads >> kBits & kEven) << 16));
  }
}

}  // namespace
}  // namespace anyzero
