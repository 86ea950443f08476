// What one thread does to encode or decode. It takes a run of eight values, whose codes fill whole
// bytes. "Block" here is the codec's, and the threads that share one are a team.
#pragma once

#include "codec_call.h"
#include "elements.h"

namespace anyzero {

constexpr int kCodecRun = 8;

struct ScalarBits {
  using Floats = float;
  using Words = uint32_t;
  static ANYZERO_DEVICE Words bits(float x) { return same_bits<uint32_t>(x); }
  static ANYZERO_DEVICE float floats(Words x) { return same_bits<float>(x); }
};

// Every thread that was launched together must call it, and each gets its own team's result.
// A team's size is a power of two.
template <class Thread, class T, class Combine>
ANYZERO_DEVICE T combine_over_team(const Thread& thread, int team, T own, Combine combine) {
  T* shared = reinterpret_cast<T*>(thread.shared_tallies());
  const int index = thread.index(), member = index & (team - 1);
  shared[index] = own;
  for (int distance = team / 2; distance > 0; distance /= 2) {
    thread.barrier();
    if (member < distance) shared[index] = combine(shared[index], shared[index + distance]);
  }
  thread.barrier();
  const T result = shared[index - member];
  thread.barrier();  // before the memory is used again
  return result;
}

// Zeros stand for the values past the end.
template <class T>
ANYZERO_DEVICE Pack<float, kCodecRun> load_run(const T* values, int64_t start, int64_t length) {
  Pack<float, kCodecRun> run;
  if (start + kCodecRun <= length) {
    const auto pack = load<kCodecRun>(values + start);
    for (int lane = 0; lane < kCodecRun; ++lane) run.at[lane] = float(pack.at[lane]);
  } else {
    for (int lane = 0; lane < kCodecRun; ++lane)
      run.at[lane] = start + lane < length ? float(values[start + lane]) : 0.0f;
  }
  return run;
}

// A few bytes, held in words with the first byte lowest. Whole words move at once if aligned.
template <int kBytes>
struct Bits {
  uint32_t words[(kBytes + 3) / 4] = {};

  ANYZERO_DEVICE void put(int position, int width, uint32_t field) {
    words[position / 32] |= field << position % 32;
    if (position % 32 + width > 32) words[position / 32 + 1] |= field >> (32 - position % 32);
  }

  ANYZERO_DEVICE uint32_t get(int position, int width) const {
    uint32_t field = words[position / 32] >> position % 32;
    if (position % 32 + width > 32) field |= words[position / 32 + 1] << (32 - position % 32);
    return field & ((1u << width) - 1);
  }

  ANYZERO_DEVICE void read(const uint8_t* from) {
    if (kBytes % 4 == 0 && reinterpret_cast<uintptr_t>(from) % 4 == 0) {
      for (int at = 0; at < kBytes / 4; ++at)
        words[at] = reinterpret_cast<const uint32_t*>(from)[at];
    } else {
      for (int at = 0; at < kBytes; ++at) put(8 * at, 8, from[at]);
    }
  }

  ANYZERO_DEVICE void write(uint8_t* to) const {
    if (kBytes % 4 == 0 && reinterpret_cast<uintptr_t>(to) % 4 == 0) {
      for (int at = 0; at < kBytes / 4; ++at) reinterpret_cast<uint32_t*>(to)[at] = words[at];
    } else {
      for (int at = 0; at < kBytes; ++at) to[at] = uint8_t(get(8 * at, 8));
    }
  }
};

// A team reads its block twice, for the scale and then for the codes. The second is from the cache.
template <class Code, class T>
struct EncodeWork {
  CodecCall call;
  Rounding rounding;
  int team;

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    const int64_t block = thread.block() * (kBlockThreads / team) + thread.index() / team;
    const int64_t start = block * call.block_size;
    const int first = (thread.index() & (team - 1)) * kCodecRun;
    const float scale = scale_of<Code>(peak_of(thread, start, first));
    if (start >= call.length) return;
    uint8_t* const record = call.records + block * record_bytes<Code>(call.block_size);
    for (int at = first; at < call.block_size; at += team * kCodecRun) {
      codes_of(start + at, inverse_of(scale)).write(record + at / kCodecRun * Code::kBits);
    }
    const Bits<kScaleBytes> bits = {{ScalarBits::bits(scale)}};
    if (first == 0) bits.write(record + call.block_size / kCodecRun * Code::kBits);
  }

  template <class Thread>
  ANYZERO_DEVICE float peak_of(const Thread& thread, int64_t start, int first) const {
    uint32_t own = 0;
    float sum = 0, nonzero = 0;
    for (int at = first; at < call.block_size; at += team * kCodecRun) {
      const auto run = load_run(static_cast<const T*>(call.values), start + at, call.length);
      for (int lane = 0; lane < kCodecRun; ++lane) {
        const uint32_t magnitude = magnitude_bits<ScalarBits>(run.at[lane]);
        own = magnitude > own ? magnitude : own;
        sum += ScalarBits::floats(magnitude);
        nonzero += magnitude != 0;
      }
    }
    const auto most = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
    const float peak = ScalarBits::floats(combine_over_team(thread, team, own, most));
    if (Code::kBits > 1 || rounding.is_stochastic) return peak;
    const auto add = [](float a, float b) { return a + b; };
    sum = combine_over_team(thread, team, sum, add);
    return mean_magnitude(sum, combine_over_team(thread, team, nonzero, add), peak);
  }

  ANYZERO_DEVICE Bits<Code::kBits> codes_of(int64_t start, float inverse) const {
    const auto run = load_run(static_cast<const T*>(call.values), start, call.length);
    Bits<Code::kBits> codes;
    for (int lane = 0; lane < kCodecRun; ++lane) {
      const uint32_t position = rounding.offset + uint32_t(start) + lane;
      const float dither =
          rounding.is_stochastic ? dither_of<ScalarBits>(noise_at(position, rounding.key)) : 0.0f;
      const uint32_t code = Code::template encode<ScalarBits>(run.at[lane], inverse, dither);
      codes.put(lane * Code::kBits, Code::kBits, code);
    }
    return codes;
  }
};

template <class Code, class T>
struct DecodeWork {
  CodecCall call;
  Decoding decoding;
  int team;

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    const int64_t block = thread.block() * (kBlockThreads / team) + thread.index() / team;
    const int64_t start = block * call.block_size;
    if (start >= call.length) return;
    const uint8_t* const record = call.records + block * record_bytes<Code>(call.block_size);
    Bits<kScaleBytes> bits;
    bits.read(record + call.block_size / kCodecRun * Code::kBits);
    const float scale = ScalarBits::floats(bits.words[0]) * decoding.factor;
    const int first = (thread.index() & (team - 1)) * kCodecRun;
    for (int at = first; at < call.block_size; at += team * kCodecRun) {
      Bits<Code::kBits> codes;
      codes.read(record + at / kCodecRun * Code::kBits);
      write_run(codes, scale, start + at);
    }
  }

  ANYZERO_DEVICE void write_run(const Bits<Code::kBits>& codes, float scale, int64_t start) const {
    T* const values = static_cast<T*>(call.values);
    Pack<float, kCodecRun> old = {};
    if (decoding.adds) old = load_run(values, start, call.length);
    Pack<T, kCodecRun> run;
    for (int lane = 0; lane < kCodecRun; ++lane) {
      const uint32_t code = codes.get(lane * Code::kBits, Code::kBits);
      const float value = Code::template decode<ScalarBits>(code) * scale;
      run.at[lane] = T(decoding.adds ? value + old.at[lane] : value);
    }
    if (start + kCodecRun <= call.length) return store(values + start, run);
    for (int lane = 0; lane < kCodecRun; ++lane) {
      if (start + lane < call.length) values[start + lane] = run.at[lane];
    }
  }
};

}  // namespace anyzero
