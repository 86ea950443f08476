// Cuts an op into launches. A vendor's Stream has its fp16 type, Half, and launch(blocks, work),
// which calls work(thread) in each of a block's kBlockThreads threads.
#pragma once

#include <algorithm>

#include "codec_work.h"
#include "narrow_work.h"
#include "norm_work.h"
#include "step_work.h"

namespace anyzero {

template <class Half, class Body>
void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kBFloat16) return body(BFloat16());
  if (dtype == Dtype::kFloat16) return body(Half());
  body(float());
}

inline int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

template <class Rule, class Work, class Stream, class Call>
void launch_groups(const Stream& stream, const Call& call, const std::vector<AnyRule>& groups) {
  for (size_t first = 0; first < groups.size(); first += kGroupsPerLaunch) {
    Work work = {call, int64_t(first), {}};
    static_assert(sizeof work <= 1024);
    const size_t count = std::min<size_t>(kGroupsPerLaunch, groups.size() - first);
    for (size_t slot = 0; slot < count; ++slot)
      work.groups[slot] = std::get<Rule>(groups[first + slot]);
    stream.launch(divide_up(call.length, Work::kTile), work);
  }
}

template <class Stream>
void launch_step(const Stream& stream, const StepCall& call, const std::vector<AnyRule>& groups) {
  if (call.length == 0 || call.segment_count == 0) return;
  with_type<typename Stream::Half>(call.gradient_dtype, [&](auto gradient) {
    with_type<typename Stream::Half>(call.weights_dtype, [&](auto weight) {
      const auto launch = [&](auto rule) {
        using Work = StepWork<decltype(rule), decltype(gradient), decltype(weight)>;
        launch_groups<decltype(rule), Work>(stream, call, groups);
      };
      std::visit(launch, groups.at(0));
    });
  });
}

template <class Stream>
void launch_narrow_step(const Stream& stream, const NarrowCall& call,
                        const std::vector<AnyRule>& groups) {
  if (call.length == 0 || call.segment_count == 0) return;
  const auto launch = [&](auto rule) {
    using Rule = decltype(rule);
    if (call.state_kind == StateKind::kRecords) {
      return launch_groups<Rule, NarrowWork<Rule, true>>(stream, call, groups);
    }
    launch_groups<Rule, NarrowWork<Rule, false>>(stream, call, groups);
  };
  std::visit(launch, groups.at(0));
}

template <class Stream>
void launch_norm(const Stream& stream, const NormCall& call) {
  if (call.length == 0) return;
  const int64_t blocks =
      std::min<int64_t>(divide_up(call.length, kLeastNormElementsPerBlock), kMostNormBlocks);
  auto* of_blocks = reinterpret_cast<Tally*>(call.workspace);
  with_type<typename Stream::Half>(call.dtype, [&](auto element) {
    using T = decltype(element);
    const auto* values = static_cast<const T*>(call.values);
    stream.launch(blocks, TallyWork<T>{values, call.length, blocks, of_blocks});
  });
  stream.launch(1, TotalWork{of_blocks, blocks, call.totals});
}

// Work is EncodeWork or DecodeWork, and `settings` its Rounding or its Decoding.
template <template <class, class> class Work, class Stream, class Settings>
void launch_codec(const Stream& stream, const CodecCall& call, Settings settings) {
  int team = kBlockThreads;
  while (team * kCodecRun > call.block_size) team /= 2;
  const int64_t blocks = divide_up(divide_up(call.length, call.block_size), kBlockThreads / team);
  with_code(call.code, [&](auto code) {
    with_type<typename Stream::Half>(call.dtype, [&](auto element) {
      stream.launch(blocks, Work<decltype(code), decltype(element)>{call, settings, team});
    });
  });
}

}  // namespace anyzero
