// What one thread does in the norm's two passes. With no atomics, every sum has a fixed order.
#pragma once

#include "elements.h"
#include "ops.h"

namespace anyzero {

constexpr int kNormPackBytes = 16;
constexpr int64_t kLeastNormElementsPerBlock = 32 * kBlockThreads;

struct Tally {
  float squares, non_finite;

  ANYZERO_DEVICE void add(Tally other) {
    squares += other.squares;
    non_finite += other.non_finite;
  }
};

// Every thread of the block must call it, and thread 0 gets the total.
template <class Thread>
ANYZERO_DEVICE Tally add_over_block(const Thread& thread, Tally own) {
  Tally* shared = thread.shared_tallies();
  const int index = thread.index();
  shared[index] = own;
  for (int distance = kBlockThreads / 2; distance > 0; distance /= 2) {
    thread.barrier();
    if (index < distance) shared[index].add(shared[index + distance]);
  }
  return shared[index];
}

template <class T>
struct TallyWork {
  const T* values;
  int64_t length, blocks;
  Tally* of_blocks;

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    Tally tally = {0, 0};
    for_each_pack<kNormPackBytes / sizeof(T)>(
        values, 0, length, thread.block() * kBlockThreads + thread.index(), blocks * kBlockThreads,
        [&](int64_t at, auto count) { tally.add(of_pack<decltype(count)::value>(at)); });
    tally = add_over_block(thread, tally);
    if (thread.index() == 0) of_blocks[thread.block()] = tally;
  }

  template <int kCount>
  ANYZERO_DEVICE Tally of_pack(int64_t at) const {
    const auto pack = load<kCount>(values + at);
    float squares = 0;
    bool finite = true;  // the sum cannot tell, because it may only have overflowed
    for (int lane = 0; lane < kCount; ++lane) {
      const float x = float(pack.at[lane]);
      squares += x * x;
      finite &= is_finite(x);
    }
    return {squares, finite ? 0.0f : 1.0f};
  }
};

// For one block.
struct TotalWork {
  const Tally* of_blocks;
  int64_t blocks;
  float* totals;

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    Tally tally = {0, 0};
    for (int64_t at = thread.index(); at < blocks; at += kBlockThreads) tally.add(of_blocks[at]);
    tally = add_over_block(thread, tally);
    if (thread.index() == 0) {
      totals[0] += tally.squares;
      totals[1] += tally.non_finite > 0 ? 1.0f : 0.0f;
    }
  }
};

}  // namespace anyzero
