// What one thread does in the step on narrow state. With 8-bit state it takes all the values that
// share a scale, so threads never wait for each other.
#pragma once

#include "codec_work.h"
#include "narrow_call.h"
#include "step_work.h"

// Arrays stay in registers only if every loop over them is unrolled.
#if defined(__CUDACC__) || defined(__clang__)
#define ANYZERO_UNROLL _Pragma("unroll")
#else
#define ANYZERO_UNROLL
#endif

namespace anyzero {

constexpr int kNarrowPack = 8;

using NarrowPack = Pack<float, kNarrowPack>;

// In integer arithmetic: one kernel serves every dtype, and must load on a device without fp16.
struct Float16 {
  using Code = FloatCode<5, 10, 2 * 65536>;  // whose largest has the bits of infinity

  uint16_t bits;

  Float16() = default;
  ANYZERO_DEVICE explicit Float16(float x) {
    bits = x == x ? Code::encode<ScalarBits>(x, 1.0f, 0.0f) : 0x7e00;
  }
  ANYZERO_DEVICE explicit operator float() const {
    const uint32_t wide = ScalarBits::bits(Code::decode<ScalarBits>(uint32_t(bits)));
    return ScalarBits::floats((bits & 0x7c00) == 0x7c00 ? wide | 0x7f800000u : wide);
  }
};

// These take the first `count` elements of a pack, and zeros stand for the rest.
template <class T>
ANYZERO_DEVICE NarrowPack load_floats(const T* from, int64_t count) {
  Pack<T, kNarrowPack> pack = {};
  if (count >= kNarrowPack) {
    pack = load<kNarrowPack>(from);
  } else {
    ANYZERO_UNROLL for (int lane = 0; lane < kNarrowPack; ++lane) {
      if (lane < count) pack.at[lane] = from[lane];
    }
  }
  NarrowPack floats;
  ANYZERO_UNROLL for (int lane = 0; lane < kNarrowPack; ++lane) {
    floats.at[lane] = float(pack.at[lane]);
  }
  return floats;
}

template <class T>
ANYZERO_DEVICE void store_floats(T* to, const NarrowPack& floats, int64_t count) {
  Pack<T, kNarrowPack> pack;
  ANYZERO_UNROLL for (int lane = 0; lane < kNarrowPack; ++lane) pack.at[lane] = T(floats.at[lane]);
  if (count >= kNarrowPack) return store(to, pack);
  ANYZERO_UNROLL for (int lane = 0; lane < kNarrowPack; ++lane) {
    if (lane < count) to[lane] = pack.at[lane];
  }
}

// All threads take the same branch, which costs little and saves a kernel for each mixture.
ANYZERO_DEVICE NarrowPack load_as(Dtype dtype, const void* from, int64_t at, int64_t count) {
  if (dtype == Dtype::kBFloat16) return load_floats(static_cast<const BFloat16*>(from) + at, count);
  if (dtype == Dtype::kFloat16) return load_floats(static_cast<const Float16*>(from) + at, count);
  return load_floats(static_cast<const float*>(from) + at, count);
}

ANYZERO_DEVICE void store_as(Dtype dtype, void* to, int64_t at, const NarrowPack& x,
                             int64_t count) {
  if (dtype == Dtype::kBFloat16) return store_floats(static_cast<BFloat16*>(to) + at, x, count);
  if (dtype == Dtype::kFloat16) return store_floats(static_cast<Float16*>(to) + at, x, count);
  store_floats(static_cast<float*>(to) + at, x, count);
}

ANYZERO_DEVICE float round_as(Dtype dtype, float x, uint32_t noise) {
  if (dtype == Dtype::kBFloat16) return round_to_bf16<ScalarBits>(x, noise);
  return dtype == Dtype::kFloat16 ? round_to_fp16<ScalarBits>(x, noise) : x;
}

template <class Rule, bool kHasRecords>
struct NarrowWork {
  static constexpr int64_t kTile = kStateBlock * kBlockThreads;
  static constexpr int kPacks = kStateBlock / kNarrowPack;
  using State = NarrowPack[Rule::kStates];

  NarrowCall call;
  int64_t first_group;
  Rule groups[kGroupsPerLaunch];

  template <class Thread>
  ANYZERO_DEVICE void operator()(const Thread& thread) const {
    constexpr int kRun = kHasRecords ? kStateBlock : kNarrowPack;
    for_each_segment(
        *this, thread, [&](const Rule& rule, int64_t segment, int64_t begin, int64_t end) {
          const uint32_t noise_offset = call.noise_offsets[segment] + uint32_t(call.offset);
          for (int64_t at = begin + thread.index() * kRun; at < end; at += kBlockThreads * kRun) {
            if constexpr (kHasRecords) {
              on_block<Thread>(rule, at, end - at, noise_offset + uint32_t(at));
            } else {
              on_values<Thread>(rule, at, end - at, noise_offset + uint32_t(at));
            }
          }
        });
  }

  // It writes the master and the weights, and leaves the new state to the caller.
  // `position` is that of the first element's noise.
  template <class Thread>
  ANYZERO_DEVICE void update(const Rule& rule, int64_t at, int64_t count, uint32_t position,
                             State& state) const {
    NarrowPack master = load_as(call.master_dtype, call.master, at, count);
    const NarrowPack gradient = load_as(call.gradient_dtype, call.gradient, at, count);
    const float scale = *call.scale;
    ANYZERO_UNROLL for (int lane = 0; lane < kNarrowPack; ++lane) {
      float own[Rule::kStates];
      for (int index = 0; index < Rule::kStates; ++index) own[index] = state[index].at[lane];
      rule.template update<Thread>(gradient.at[lane] * scale, master.at[lane], own);
      for (int index = 0; index < Rule::kStates; ++index) {
        state[index].at[lane] = lane < count ? own[index] : 0.0f;
      }
      const uint32_t noise = master_noise(noise_at(position + lane, call.noise_key));
      master.at[lane] = round_as(call.master_dtype, master.at[lane], noise);
    }
    store_as(call.master_dtype, call.master, at, master, count);
    if (call.weights) store_as(call.weights_dtype, call.weights, at, master, count);
  }

  template <class Thread>
  ANYZERO_DEVICE void on_values(const Rule& rule, int64_t at, int64_t count,
                                uint32_t position) const {
    const Dtype dtype = call.state_kind == StateKind::kFloat32 ? Dtype::kFloat32 : Dtype::kBFloat16;
    State state = {};
    ANYZERO_UNROLL for (int index = 0; index < Rule::kStates; ++index) {
      if (call.state[index]) state[index] = load_as(dtype, call.state[index], at, count);
    }
    update<Thread>(rule, at, count, position, state);
    ANYZERO_UNROLL for (int index = 0; index < Rule::kStates; ++index) {
      if (!call.state[index]) continue;
      ANYZERO_UNROLL for (int lane = 0; lane < kNarrowPack; ++lane) {
        const uint32_t noise = state_noise(noise_at(position + lane, call.noise_key), index);
        state[index].at[lane] = round_as(dtype, state[index].at[lane], noise);
      }
      store_as(dtype, call.state[index], at, state[index], count);
    }
  }

  template <class Thread>
  ANYZERO_DEVICE void on_block(const Rule& rule, int64_t at, int64_t count,
                               uint32_t position) const {
    State state[kPacks];
    decode<0>(at, state);
    if constexpr (Rule::kStates > 1) decode<1>(at, state);
    ANYZERO_UNROLL for (int pack = 0; pack < kPacks; ++pack) {
      const int first = pack * kNarrowPack;
      update<Thread>(rule, at + first, count - first, position + first, state[pack]);
    }
    encode<0>(at, position, state);
    if constexpr (Rule::kStates > 1) encode<1>(at, position, state);
  }

  ANYZERO_DEVICE uint8_t* record(int index, int64_t at) const {
    return reinterpret_cast<uint8_t*>(call.state[index]) + at / kStateBlock * kStateRecordBytes;
  }

  template <int kIndex>
  ANYZERO_DEVICE void decode(int64_t at, State (&state)[kPacks]) const {
    Bits<kStateRecordBytes> bits;
    bits.read(record(kIndex, at));
    const float scale = ScalarBits::floats(bits.words[kStateBlock / 4]);
    ANYZERO_UNROLL for (int place = 0; place < kStateBlock; ++place) {
      state[place / kNarrowPack][kIndex].at[place % kNarrowPack] =
          decode_state<StateCode<Rule, kIndex>, ScalarBits>(bits.get(8 * place, 8)) * scale;
    }
  }

  template <int kIndex>
  ANYZERO_DEVICE void encode(int64_t at, uint32_t position, const State (&state)[kPacks]) const {
    using Code = StateCode<Rule, kIndex>;
    uint32_t peak = 0;
    ANYZERO_UNROLL for (int place = 0; place < kStateBlock; ++place) {
      const float x = state[place / kNarrowPack][kIndex].at[place % kNarrowPack];
      const uint32_t magnitude = magnitude_bits<ScalarBits>(x);
      peak = magnitude > peak ? magnitude : peak;
    }
    const StateScale scale = state_scale<Code>(peak);
    const float inverse = ScalarBits::floats(scale.inverse);
    Bits<kStateRecordBytes> bits;
    ANYZERO_UNROLL for (int place = 0; place < kStateBlock; ++place) {
      const float x = state[place / kNarrowPack][kIndex].at[place % kNarrowPack];
      const uint32_t noise = state_noise(noise_at(position + place, call.noise_key), kIndex);
      bits.put(8 * place, 8, encode_state<Code, ScalarBits>(x, inverse, noise) & 0xffu);
    }
    bits.words[kStateBlock / 4] = scale.scale;
    bits.write(record(kIndex, at));
  }
};

}  // namespace anyzero
