// Walking through memory faster than the processor's own prefetcher, which stops at each page.
// It has internal linkage, because each SIMD path compiles its own copy.
#pragma once

#include <cstdint>
#include <cstring>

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

}  // namespace anyzero
