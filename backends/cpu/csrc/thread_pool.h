#pragma once

#include <cstddef>
#include <functional>

namespace anyzero {

// Runs task(0) to task(count - 1) on at most `threads` threads, the caller's among them.
void parallel_for(size_t count, int threads, const std::function<void(size_t)>& task);

}  // namespace anyzero
