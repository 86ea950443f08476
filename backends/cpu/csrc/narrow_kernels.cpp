// CMake compiles this file once for each SIMD path, naming the result in ANYZERO_NARROW.
#include "codec_lanes.h"
#include "narrow.h"

namespace anyzero {
namespace {

struct Math : VectorBits {
  static Floats sqrt(Floats x) { return root(x); }
};

// One vector takes long from its loads to its stores. So a batch of them goes through each stage
// together, which keeps the processor busy.
constexpr size_t kBatch = 4 * kLanes > kStateBlock ? 4 * kLanes : kStateBlock;
constexpr size_t kVectors = kBatch / kLanes, kVectorsInBlock = kStateBlock / kLanes;
constexpr size_t kBlocks = kBatch / kStateBlock;
static_assert(kRun == kStateBlock);

using Values = Floats[kVectors];
using Scales = StateScale[kBlocks];

template <size_t kCount = kVectors, class Body>
inline void unrolled(Body body) {
#pragma GCC unroll 8
  for (size_t index = 0; index < kCount; ++index) body(index);
}

// The elements of a batch. Only a segment's last is short, and zeros stand for what it lacks.
struct Batch {
  size_t start, length;

  // It branches on the dtype, which costs little and saves a copy of the loop for each mixture.
  void read_values(Dtype dtype, const void* from, Values& values) const {
    const auto read_all = [&](auto element) {
      const auto* typed = static_cast<const decltype(element)*>(from) + start;
      decltype(element) padded[kBatch];
      if (length < kBatch) {
        std::memset(padded, 0, sizeof padded);
        typed = static_cast<decltype(typed)>(std::memcpy(padded, typed, length * sizeof element));
      }
      for (size_t at = 0; at < kBatch; at += 64 / sizeof element) prefetch_after(typed + at);
      unrolled([&](size_t vector) { values[vector] = load(typed + vector * kLanes); });
    };
    if (dtype == Dtype::kBFloat16) return read_all(BFloat16{});
    if (dtype == Dtype::kFloat16) return read_all(Float16{});
    read_all(float{});
  }

  // store_one(address, vector's index) writes one vector.
  template <class T, class StoreOne>
  void write_each(void* to, StoreOne store_one) const {
    T padded[kBatch], *const target = static_cast<T*>(to) + start;
    T* const first = length < kBatch ? padded : target;
    unrolled([&](size_t vector) { store_one(first + vector * kLanes, vector); });
    if (length < kBatch) std::memcpy(target, padded, length * sizeof(T));
  }

  void write_nearest(Dtype dtype, void* to, const Values& values) const {
    const auto store_one = [&](auto* address, size_t vector) { store(address, values[vector]); };
    if (dtype == Dtype::kBFloat16) return write_each<BFloat16>(to, store_one);
    if (dtype == Dtype::kFloat16) return write_each<Float16>(to, store_one);
    write_each<float>(to, store_one);
  }

  // `values` become what has been written.
  template <class NoiseOf>
  void write_rounded(Dtype dtype, void* to, Values& values, NoiseOf noise_of) const {
    if (dtype == Dtype::kBFloat16) {
      return write_each<BFloat16>(to, [&](BFloat16* address, size_t vector) {
        values[vector] = round_to_bf16<Math>(values[vector], noise_of(vector));
        write(address, narrow(Words(values[vector]) >> 16));
      });
    }
    if (dtype == Dtype::kFloat16) {
      unrolled([&](size_t at) { values[at] = round_to_fp16<Math>(values[at], noise_of(at)); });
    }
    write_nearest(dtype, to, values);
  }

  uint8_t* record(void* records, size_t block) const {
    return static_cast<uint8_t*>(records) + (start / kStateBlock + block) * kStateRecordBytes;
  }

  template <class Code>
  void decode(void* records, Values& values) const {
    prefetch_after(record(records, 0));
    unrolled([&](size_t vector) {
      const size_t block = vector / kVectorsInBlock, lane = vector % kVectorsInBlock * kLanes;
      if (block * kStateBlock >= length) return;
      const uint8_t* const from = record(records, block);
      const float scale = read<float>(from + kStateBlock);
      values[vector] = decode_state<Code, Math>(unpack<8>(from, lane)) * scale;
    });
  }

  // It also makes zeros of the values that the batch lacks.
  template <class Code>
  void find_scales(Values& values, Scales& scales) const {
    Words peaks[kBlocks] = {};
    unrolled([&](size_t vector) {
      const auto is_present = lane_numbers() + uint32_t(vector * kLanes) < uint32_t(length);
      if (length < kBatch) values[vector] = is_present ? values[vector] : Floats{};
      Words& peak = peaks[vector / kVectorsInBlock];
      peak = greater(peak, magnitude_bits<Math>(values[vector]));
    });
    unrolled<kBlocks>([&](size_t at) { scales[at] = state_scale<Code>(greatest_lane(peaks[at])); });
  }

  template <class Code, class NoiseOf>
  void encode(void* records, const Values& values, const Scales& scales, NoiseOf noise_of) const {
    unrolled<kBlocks>([&](size_t block) {
      if (block * kStateBlock >= length) return;
      const float inverse = read<float>(&scales[block].inverse);
      pack_run<8>(record(records, block), [&](size_t lane) {
        const size_t vector = block * kVectorsInBlock + lane / kLanes;
        return encode_state<Code, Math>(values[vector], inverse, noise_of(vector));
      });
      write(record(records, block) + kStateBlock, scales[block].scale);
    });
  }
};

template <bool kHasRecords, class Rule>
inline void step_batch(const NarrowCall& call, const Rule& rule, float scale, uint32_t noise_offset,
                       Batch batch) {
  using First = StateCode<Rule, 0>;
  using Second = StateCode<Rule, 1>;
  const Dtype dtype = call.state_kind == StateKind::kFloat32 ? Dtype::kFloat32 : Dtype::kBFloat16;
  Values master, gradient, state[Rule::kStates] = {};
  batch.read_values(call.master_dtype, call.master, master);
  batch.read_values(call.gradient_dtype, call.gradient, gradient);
  if constexpr (kHasRecords) {
    batch.decode<First>(call.state[0], state[0]);
    if constexpr (Rule::kStates > 1) batch.decode<Second>(call.state[1], state[1]);
  } else if (call.state[0]) {
    unrolled<Rule::kStates>(
        [&](size_t at) { batch.read_values(dtype, call.state[at], state[at]); });
  }

  unrolled([&](size_t vector) {
    Floats own[Rule::kStates];
    unrolled<Rule::kStates>([&](size_t index) { own[index] = state[index][vector]; });
    rule.template update<Math>(gradient[vector] * scale, master[vector], own);
    unrolled<Rule::kStates>([&](size_t index) { state[index][vector] = own[index]; });
  });
  Scales scales[Rule::kStates];
  if constexpr (kHasRecords) {
    batch.find_scales<First>(state[0], scales[0]);
    if constexpr (Rule::kStates > 1) batch.find_scales<Second>(state[1], scales[1]);
  }

  Words words[kVectors];
  unrolled([&](size_t vector) {
    const uint32_t position = noise_offset + uint32_t(batch.start + vector * kLanes);
    words[vector] = noise_at(lane_numbers() + position, call.noise_key);
  });
  const auto noise_of = [&](int index) {
    return [&, index](size_t vector) { return state_noise(words[vector], index); };
  };
  batch.write_rounded(call.master_dtype, call.master, master,
                      [&](size_t vector) { return master_noise(words[vector]); });
  if (call.weights) batch.write_nearest(call.weights_dtype, call.weights, master);
  if constexpr (kHasRecords) {
    batch.encode<First>(call.state[0], state[0], scales[0], noise_of(0));
    if constexpr (Rule::kStates > 1) {
      batch.encode<Second>(call.state[1], state[1], scales[1], noise_of(1));
    }
  } else if (call.state[0]) {
    unrolled<Rule::kStates>(
        [&](size_t at) { batch.write_rounded(dtype, call.state[at], state[at], noise_of(at)); });
  }
}

// The call and the rule are copies, which no store can be thought to change.
template <bool kHasRecords, class Rule>
__attribute__((flatten)) void step_batches(const NarrowCall call, const Rule rule,
                                           uint32_t noise_offset, size_t begin, size_t end) {
  const float scale = *call.scale;
  for (; begin + kBatch <= end; begin += kBatch) {
    step_batch<kHasRecords>(call, rule, scale, noise_offset, {begin, kBatch});
  }
  if (begin < end) step_batch<kHasRecords>(call, rule, scale, noise_offset, {begin, end - begin});
}

void step_range(const NarrowCall& call, const AnyRule& any_rule, uint32_t noise_offset,
                size_t begin, size_t end) {
  const auto run = [&](auto rule) {
    if (call.state_kind == StateKind::kRecords) {
      return step_batches<true>(call, rule, noise_offset, begin, end);
    }
    step_batches<false>(call, rule, noise_offset, begin, end);
  };
  std::visit(run, any_rule);
}

}  // namespace

const NarrowKernels ANYZERO_NARROW = {step_range};

}  // namespace anyzero
