// How a GPU thread reads and writes elements: several at once, wherever the address allows.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ANYZERO_DEVICE __device__ __forceinline__
#else
#define ANYZERO_DEVICE inline __attribute__((always_inline))
#endif

namespace anyzero {

constexpr int kBlockThreads = 256;

template <class To, class From>
ANYZERO_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ANYZERO_DEVICE bool is_finite(float x) {
  return (same_bits<uint32_t>(x) & 0x7f800000) != 0x7f800000;
}

// In integer arithmetic, because not every GPU has instructions for it.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  ANYZERO_DEVICE explicit BFloat16(float x) {
    const uint32_t wide = same_bits<uint32_t>(x);
    const bool is_nan = (wide & 0x7fffffff) > 0x7f800000;
    bits = is_nan ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  ANYZERO_DEVICE explicit operator float() const { return same_bits<float>(uint32_t(bits) << 16); }
};

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

// Compilers move this as one vector, and may take a pack of small structs apart.
template <int kBytes>
using Words = Pack<uint32_t, kBytes / 4>;

// A buffer that is aligned unlike its fellows is read one element at a time.
template <int kCount, class T>
ANYZERO_DEVICE Pack<T, kCount> load(const T* from) {
  Pack<T, kCount> pack;
  if constexpr (kCount > 1) {
    if (reinterpret_cast<uintptr_t>(from) % sizeof pack == 0) {
      const auto words = *reinterpret_cast<const Words<sizeof pack>*>(from);
      memcpy(static_cast<void*>(&pack), &words, sizeof pack);
      return pack;
    }
  }
  for (int lane = 0; lane < kCount; ++lane) pack.at[lane] = from[lane];
  return pack;
}

template <int kCount, class T>
ANYZERO_DEVICE void store(T* to, const Pack<T, kCount>& pack) {
  if constexpr (kCount > 1) {
    if (reinterpret_cast<uintptr_t>(to) % sizeof pack == 0) {
      *reinterpret_cast<Words<sizeof pack>*>(to) = same_bits<Words<sizeof pack>>(pack);
      return;
    }
  }
  for (int lane = 0; lane < kCount; ++lane) to[lane] = pack.at[lane];
}

ANYZERO_DEVICE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
ANYZERO_DEVICE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

// One thread's share of [begin, end): visit(index, Count) for packs that are aligned in `buffer`,
// and for the single elements before the first and after the last.
template <int kCount, class T, class Visit>
ANYZERO_DEVICE void for_each_pack(const T* buffer, int64_t begin, int64_t end, int64_t thread,
                                  int64_t threads, Visit visit) {
  const int past_boundary = reinterpret_cast<uintptr_t>(buffer + begin) / sizeof(T) % kCount;
  const int64_t body = lesser(begin + (kCount - past_boundary) % kCount, end);
  const int64_t tail = end - (end - body) % kCount;
  for (int64_t index = body + thread * kCount; index < tail; index += threads * kCount) {
    visit(index, Count<kCount>());
  }
  if (begin + thread < body) visit(begin + thread, Count<1>());
  if (tail + thread < end) visit(tail + thread, Count<1>());
}

}  // namespace anyzero
