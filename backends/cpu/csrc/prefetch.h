// Walking through memory faster than the processor's own prefetcher, which stops at each page.
// It has internal linkage, because each SIMD path compiles its own copy.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace anyzero {

static inline void prefetch_after(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 2048));
}

// The source and the destination are the same bytes, or do not overlap.
static inline void copy(char* to, const char* from, size_t bytes) {
  if (to == from) return;
  constexpr size_t kLine = 64;
  for (; bytes >= kLine; to += kLine, from += kLine, bytes -= kLine) {
    prefetch_after(from);
    prefetch_after(to);
    std::memcpy(to, from, kLine);
  }
  if (bytes) std::memcpy(to, from, bytes);
}

// A copy that goes straight to memory, past the caches, if the processor can and it is long enough.
//
// That saves reading the destination first. And where two cores share no cache, as on a chip made
// of several dies, one reads what the other wrote faster from memory than from the other's cache.
static inline void copy_past_caches(char* to, const char* from, size_t bytes) {
#ifdef __SSE2__
  constexpr size_t kLine = 64, kWorthwhile = 128 << 10;
  if (bytes >= kWorthwhile && to != from) {
    const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from, head);
    for (to += head, from += head, bytes -= head; bytes >= kLine;
         to += kLine, from += kLine, bytes -= kLine) {
      prefetch_after(from);
      for (size_t at = 0; at < kLine; at += sizeof(__m128i)) {
        const __m128i value = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), value);
      }
    }
    _mm_sfence();  // such stores could otherwise land after the word that they are there
  }
#endif
  copy(to, from, bytes);
}

}  // namespace anyzero
