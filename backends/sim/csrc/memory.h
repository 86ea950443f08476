// The devices' memory: host memory underneath, counted against a capacity.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "block.h"

namespace sim {

c10::Allocator* device_allocator();

// Null for a storage that has no memory.
Block* block_of(const c10::DataPtr& pointer);

// Keeps as many bytes as fit, as `UntypedStorage.resize_` does.
void resize_storage(const c10::Storage& storage, size_t size);

}  // namespace sim
