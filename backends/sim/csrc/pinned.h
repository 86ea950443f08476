// Pinned host memory.
#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>
#include <memory>

namespace sim {

c10::Allocator* pinned_allocator();

// The pinned allocation that holds the address, or null. It stays allocated while this is held,
// as CUDA keeps one that a copy is still using.
std::shared_ptr<std::byte> pinned_allocation(const void* address);

}  // namespace sim
