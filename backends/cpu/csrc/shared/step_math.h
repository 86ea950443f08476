// Each optimizer's per-element arithmetic, for any backend's kernels. Nothing is vendor-specific.
//
// A rule holds one group's coefficients, and has:
//   from(group)   on the host. It takes the fields of the Python group, in order.
//   at_step(n)    the coefficients for a segment's step n. In fp32, since some GPUs have no fp64.
//   update(...)   one element, or a vector of them. The gradient is already scaled.
// Math has sqrt and expm1. Declare it in an unnamed namespace, so that the linker never swaps in a
// copy of a rule that was compiled for a newer instruction set.
#pragma once

#include <math.h>

#include <array>
#include <variant>

#ifdef __CUDACC__
#define ANYZERO_MATH __device__ __forceinline__
#else
#define ANYZERO_MATH inline
#endif

namespace anyzero {

struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr int kStates = 2;
  using Group = std::array<double, 7>;

  float l2, kept, beta1, one_minus_beta1, beta2, one_minus_beta2, eps, step_size, root_correction;
  float log_beta1, log_beta2;  // minus infinity turns a bias correction into 1

  static Adam from(const Group& group) {
    const auto [lr, beta1, beta2, eps, weight_decay, decoupled, bias_correction] = group;
    Adam rule;
    rule.l2 = float(decoupled ? 0 : weight_decay);
    rule.kept = float(decoupled ? 1 - lr * weight_decay : 1);
    rule.beta1 = float(beta1);
    rule.one_minus_beta1 = float(1 - beta1);
    rule.beta2 = float(beta2);
    rule.one_minus_beta2 = float(1 - beta2);
    rule.eps = float(eps);
    rule.step_size = float(lr);
    rule.root_correction = 1;
    rule.log_beta1 = bias_correction && beta1 > 0 ? float(log(beta1)) : -INFINITY;
    rule.log_beta2 = bias_correction && beta2 > 0 ? float(log(beta2)) : -INFINITY;
    return rule;
  }

  template <class Math>
  ANYZERO_MATH Adam at_step(int step) const {
    // 1 - pow(beta, step) would lose half its digits in fp32.
    Adam rule = *this;
    rule.step_size /= -Math::expm1(float(step) * log_beta1);
    rule.root_correction /= Math::sqrt(-Math::expm1(float(step) * log_beta2));
    return rule;
  }

  template <class Math, class T>
  ANYZERO_MATH void update(T gradient, T& master, T (&state)[kStates]) const {
    T &mean = state[0], &square = state[1];
    if (l2 != 0) gradient = gradient + master * l2;
    mean = mean * beta1 + gradient * one_minus_beta1;
    square = square * beta2 + gradient * one_minus_beta2 * gradient;
    master = master * kept - mean * step_size / (Math::sqrt(square) * root_correction + eps);
  }
};

struct Lion {
  static constexpr const char* kName = "lion";
  static constexpr int kStates = 1;
  using Group = std::array<double, 4>;

  float lr, kept, beta1, one_minus_beta1, beta2, one_minus_beta2;

  static Lion from(const Group& group) {
    const auto [lr, beta1, beta2, weight_decay] = group;
    return {float(lr),    float(1 - lr * weight_decay),
            float(beta1), float(1 - beta1),
            float(beta2), float(1 - beta2)};
  }

  template <class Math>
  ANYZERO_MATH Lion at_step(int) const {
    return *this;
  }

  template <class Math, class T>
  ANYZERO_MATH void update(T gradient, T& master, T (&state)[kStates]) const {
    T& mean = state[0];
    const T blend = mean * beta1 + gradient * one_minus_beta1, zero = {};
    master = master * kept - (blend > zero ? zero + lr : blend < zero ? zero - lr : zero);
    mean = mean * beta2 + gradient * one_minus_beta2;
  }
};

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr int kStates = 1;
  using Group = std::array<double, 4>;

  float lr, lr_decay, eps, l2;

  static Adagrad from(const Group& group) {
    const auto [lr, lr_decay, eps, weight_decay] = group;
    return {float(lr), float(lr_decay), float(eps), float(weight_decay)};
  }

  template <class Math>
  ANYZERO_MATH Adagrad at_step(int step) const {
    Adagrad rule = *this;
    rule.lr /= 1 + float(step - 1) * lr_decay;
    return rule;
  }

  template <class Math, class T>
  ANYZERO_MATH void update(T gradient, T& master, T (&state)[kStates]) const {
    T& sum = state[0];
    if (l2 != 0) gradient = gradient + master * l2;
    sum = sum + gradient * gradient;
    master = master - gradient * lr / (Math::sqrt(sum) + eps);
  }
};

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr int kStates = 1;
  using Group = std::array<double, 5>;

  float lr, momentum, undamped, l2;
  bool nesterov, is_first;

  static Sgd from(const Group& group) {
    const auto [lr, momentum, dampening, weight_decay, nesterov] = group;
    return {float(lr),           float(momentum), float(1 - dampening),
            float(weight_decay), nesterov != 0,   false};
  }

  template <class Math>
  ANYZERO_MATH Sgd at_step(int step) const {
    Sgd rule = *this;
    rule.is_first = step == 1;
    return rule;
  }

  template <class Math, class T>
  ANYZERO_MATH void update(T gradient, T& master, T (&state)[kStates]) const {
    T& buffer = state[0];
    if (l2 != 0) gradient = gradient + master * l2;
    if (momentum != 0) {
      buffer = is_first ? gradient : buffer * momentum + gradient * undamped;
      gradient = nesterov ? gradient + buffer * momentum : buffer;
    }
    master = master - gradient * lr;
  }
};

using AnyRule = std::variant<Adam, Lion, Adagrad, Sgd>;
constexpr int kMostStates = 2;

}  // namespace anyzero
