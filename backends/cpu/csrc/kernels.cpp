// CMake compiles this file once for each SIMD path, naming the path in ANYZERO_PATH.
#include "kernels.h"

#include "codec.h"
#include "lanes.h"
#include "narrow.h"

namespace anyzero {
namespace {

struct VectorMath {
  static Floats sqrt(Floats x) { return root(x); }
};

template <class Gradient, class Weight, class Rule>
void step_typed(const StepCall call, const Rule rule, size_t begin, size_t end) {
  const auto* gradient = static_cast<const Gradient*>(call.gradient);
  auto* weights = static_cast<Weight*>(call.weights);
  const float scale = *call.scale;
  for_each_vector(begin, end, [=](size_t at, size_t count) {
    Floats master = load(call.master + at, count), state[Rule::kStates] = {};
    for (int index = 0; index < Rule::kStates; ++index) {
      if (call.state[index]) state[index] = load(call.state[index] + at, count);
    }
    rule.template update<VectorMath>(load(gradient + at, count) * scale, master, state);
    store(call.master + at, master, count);
    for (int index = 0; index < Rule::kStates; ++index) {
      if (call.state[index]) store(call.state[index] + at, state[index], count);
    }
    if (weights) store(weights + at, master, count);
  });
}

void step(const StepCall& call, const AnyRule& any_rule, size_t begin, size_t end) {
  with_type(call.gradient_dtype, [&](auto gradient) {
    with_type(call.weights_dtype, [&](auto weight) {
      const auto run = [&](auto rule) {
        step_typed<decltype(gradient), decltype(weight)>(call, rule, begin, end);
      };
      std::visit(run, any_rule);
    });
  });
}

double add_lanes(Floats x) {
  double total = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

template <class T>
double sum_of_squares(const T* values, size_t begin, size_t end) {
  constexpr size_t kChains = 4;  // independent sums hide the latency of each addition
  Floats chains[kChains] = {};
  for (; begin + kChains * kLanes <= end; begin += kChains * kLanes) {
    for (size_t chain = 0; chain < kChains; ++chain) {
      const Floats x = load(values + begin + chain * kLanes);
      chains[chain] += x * x;
    }
  }
  Floats total = (chains[0] + chains[1]) + (chains[2] + chains[3]);
  for_each_vector(begin, end, [&](size_t at, size_t count) {
    const Floats x = load(values + at, count);
    total += x * x;
  });
  return add_lanes(total);
}

template <class T>
bool all_finite(const T* values, size_t begin, size_t end) {
  Floats zero_unless_bad = {};
  for_each_vector(begin, end, [&](size_t at, size_t count) {
    zero_unless_bad += load(values + at, count) * 0;
  });
  return add_lanes(zero_unless_bad) == 0;
}

Norm norm(const void* untyped, Dtype dtype, size_t begin, size_t end) {
  return with_type(dtype, [&](auto element) {
    constexpr size_t kBlock = 2048;  // short enough to sum in fp32 and to stay in the L1 cache
    const auto* values = static_cast<const decltype(element)*>(untyped);
    Norm result;
    for (size_t start = begin; start < end; start += kBlock) {
      const size_t stop = start + kBlock < end ? start + kBlock : end;
      const double squares = sum_of_squares(values, start, stop);
      result.squares += squares;
      // A finite sum proves its terms finite. An infinite one may only have overflowed.
      if (!__builtin_isfinite(squares)) result.finite &= all_finite(values, start, stop);
    }
    return result;
  });
}

void sum(void* output, const void* const* sources, int source_count, Dtype dtype, size_t length) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_vector(0, length, [=](size_t at, size_t count) {
      Floats total = load(static_cast<const T*>(sources[0]) + at, count);
      for (int source = 1; source < source_count; ++source) {
        total += load(static_cast<const T*>(sources[source]) + at, count);
      }
      store(static_cast<T*>(output) + at, total, count);
    });
  });
}

void multiply(void* output, const void* values, float factor, Dtype dtype, size_t length) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_vector(0, length, [=](size_t at, size_t count) {
      const Floats product = load(static_cast<const T*>(values) + at, count) * factor;
      store(static_cast<T*>(output) + at, product, count);
    });
  });
}

}  // namespace

const Kernels ANYZERO_PATH = {ANYZERO_PATH_NAME, step,           norm,           sum,
                              multiply,          &ANYZERO_CODEC, &ANYZERO_NARROW};

}  // namespace anyzero
