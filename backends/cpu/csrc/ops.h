// Whole ops: they cut the work into tasks and run the kernels on several threads.
#pragma once

#include <vector>

#include "kernels.h"
#include "narrow.h"

namespace anyzero {

void step(const Kernels&, int threads, const StepCall&, const std::vector<AnyRule>& groups);
void narrow_step(const Kernels&, int threads, const NarrowCall&,
                 const std::vector<AnyRule>& groups);

// The result does not depend on the number of threads.
Norm norm(const Kernels&, int threads, const void* values, Dtype, size_t length);

// Adds in fp32, in the order of `terms`. `output` may be one of them.
void sum(const Kernels& kernels, int threads, char* output, const std::vector<const char*>& terms,
         Dtype dtype, size_t length);

}  // namespace anyzero
