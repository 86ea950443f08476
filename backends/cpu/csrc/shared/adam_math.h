// Adam's per-element arithmetic, for any backend's kernels. It includes nothing vendor-specific.
#pragma once

#include <math.h>

#ifdef __CUDACC__
#define ANYZERO_MATH __host__ __device__ static inline
#else
// Static, so that the linker never swaps in a copy compiled for a newer instruction set.
#define ANYZERO_MATH static inline
#endif

namespace anyzero {

// One optimizer group's settings.
struct AdamGroup {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled, bias_correction;
};

// What is constant over one segment for one step.
struct AdamCoefficients {
  float gradient_scale, l2, decay;
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float root_correction, eps, step_size;
};

ANYZERO_MATH AdamCoefficients adam_coefficients(const AdamGroup& group, int step, float scale) {
  const double correction1 = group.bias_correction ? 1 - pow(group.beta1, double(step)) : 1;
  const double correction2 = group.bias_correction ? 1 - pow(group.beta2, double(step)) : 1;
  AdamCoefficients c;
  c.gradient_scale = scale;
  c.l2 = float(group.decoupled ? 0 : group.weight_decay);
  c.decay = float(group.decoupled ? 1 - group.lr * group.weight_decay : 1);
  c.beta1 = float(group.beta1);
  c.one_minus_beta1 = float(1 - group.beta1);
  c.beta2 = float(group.beta2);
  c.one_minus_beta2 = float(1 - group.beta2);
  c.root_correction = float(1 / sqrt(correction2));
  c.eps = float(group.eps);
  c.step_size = float(group.lr / correction1);
  return c;
}

// T is float or a vector of floats, and `root` is its square root.
template <class T, class Root>
ANYZERO_MATH void adam_update(const AdamCoefficients& c, T gradient, T& master, T& mean, T& square,
                              Root root) {
  gradient = gradient * c.gradient_scale;
  if (c.l2 != 0) gradient = gradient + master * c.l2;
  mean = mean * c.beta1 + gradient * c.one_minus_beta1;
  square = square * c.beta2 + gradient * c.one_minus_beta2 * gradient;
  master = master * c.decay - mean * c.step_size / (root(square) * c.root_correction + c.eps);
}

}  // namespace anyzero
