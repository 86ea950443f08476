#include "pinned.h"

#include <c10/core/impl/alloc_cpu.h>

#include <functional>
#include <map>

#include "machine.h"
#include "span.h"

namespace sim {
namespace {

struct PinnedAllocation {
  std::shared_ptr<std::byte> memory;
  const void* end;
};

// Highest address first, so that `lower_bound` finds the one that starts at or below an address.
using PinnedAllocations = std::map<const void*, PinnedAllocation, std::greater<>>;

void release_pinned(void* address) {
  const auto held = lock();
  immortal<PinnedAllocations>().erase(address);
}

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(settings().has_pinning,
                "This device cannot pin memory: ANYZERO_SIM_WITHOUT says so.");
    if (size == 0) return {nullptr, c10::kCPU};
    auto* begin = static_cast<std::byte*>(c10::alloc_cpu(size));
    Span{begin, begin + size}.poison();
    const auto held = lock();
    immortal<PinnedAllocations>()[begin] = {{begin, c10::free_cpu}, begin + size};
    return {begin, begin, release_pinned, c10::kCPU};
  }

  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }
};

}  // namespace

c10::Allocator* pinned_allocator() { return &immortal<PinnedMemory>(); }

std::shared_ptr<std::byte> pinned_allocation(const void* address) {
  const auto held = lock();
  const auto& allocations = immortal<PinnedAllocations>();
  const auto found = allocations.lower_bound(address);
  if (found == allocations.end() || address >= found->second.end) return nullptr;
  return found->second.memory;
}

}  // namespace sim
