// Copies whose source and destination are the same bytes, or do not overlap.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace anyzero {

inline void copy(char* to, const char* from, size_t bytes) {
  if (to != from && bytes) std::memcpy(to, from, bytes);
}

// An ordinary store first reads its cache line from memory. A streaming store does not.
inline void copy_past_cache(char* to, const char* from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  if (to == from) return;
  constexpr size_t kLine = 64;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  copy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  _mm_sfence();
#endif
  copy(to + done, from + done, bytes - done);
}

// For the pieces of a message. A large one would leave the cache before it was read anyway.
inline auto copier_for(size_t message_bytes) {
  return message_bytes >= (4 << 20) ? copy_past_cache : copy;
}

}  // namespace anyzero
