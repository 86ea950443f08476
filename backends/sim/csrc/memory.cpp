#include "memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <memory>

#include "capture.h"
#include "machine.h"

namespace sim {
namespace {

using c10::CachingDeviceAllocator::DeviceStats;

constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

struct Usage {
  c10::CachingAllocator::Stat bytes, blocks;
  int64_t refusals = 0;
};

Usage& usage_of(c10::DeviceIndex device) {
  return immortal<std::unordered_map<c10::DeviceIndex, Usage>>()[device];
}

void release_block(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  const auto held = lock();
  block->check_release();
  Usage& usage = usage_of(block->device().index());
  usage.bytes.decrease(block->memory().size());
  usage.blocks.decrease(1);
  c10::free_cpu(block->memory().begin);
}

// It caches nothing and rounds nothing, so its figures are exactly what tensors hold.
struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const c10::Stream stream = current_stream(current_device());
    if (size == 0) return {nullptr, stream.device()};
    const auto held = lock();
    Usage& usage = usage_of(stream.device_index());
    const auto [available, capacity] = getMemoryInfo(stream.device_index());
    usage.refusals += size > available;
    TORCH_CHECK_WITH(OutOfMemoryError, size <= available, stream.device(),
                     " is out of memory. Tried to allocate ", size, " bytes, and ", available,
                     " of its ", capacity, " are free. ANYZERO_SIM_CAPACITY sets the capacity.");
    auto* begin = static_cast<std::byte*>(c10::alloc_cpu(size));
    auto* block = new Block({begin, begin + size}, stream);
    block->memory().poison();
    if (is_capturing(stream)) block->reserve_for_graph();
    usage.bytes.increase(size);
    usage.blocks.increase(1);
    return {begin, block, release_block, stream.device()};
  }

  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    const auto held = lock();
    if (Block* block = block_of(pointer)) block->record_stream(stream);
  }

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto held = lock();
    const Usage& usage = usage_of(device);
    DeviceStats stats;
    for (auto* figure : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                         &stats.requested_bytes}) {
      (*figure)[kAllPools] = usage.bytes;
    }
    for (auto* figure : {&stats.allocation, &stats.segment, &stats.active}) {
      (*figure)[kAllPools] = usage.blocks;
    }
    stats.num_ooms = usage.refusals;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const auto held = lock();
    usage_of(device).bytes.reset_accumulated();
    usage_of(device).blocks.reset_accumulated();
    usage_of(device).refusals = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const auto held = lock();
    usage_of(device).bytes.reset_peak();
    usage_of(device).blocks.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const auto held = lock();
    return {settings().capacity - usage_of(device).bytes.current, settings().capacity};
  }
};

}  // namespace

c10::Allocator* device_allocator() { return &immortal<DeviceMemory>(); }

Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(release_block); }

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard on_its_device(storage.device());
  c10::DataPtr resized = device_allocator()->allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes())) {
    const Moment moment = enqueue(current_stream(storage.device()));
    auto* from = static_cast<std::byte*>(storage.mutable_data());
    auto* to = static_cast<std::byte*>(resized.get());
    if (Block* old = block_of(storage.data_ptr())) {
      old->log({from, from + kept}, Access::kRead, moment, "a storage's resize_");
    }
    block_of(resized)->log({to, to + kept}, Access::kWrite, moment, "a storage's resize_");
    std::memcpy(to, from, kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

}  // namespace sim
