// Graph capture and replay.
//
// Captured work has to run, so that the shapes of its results are known. On a device it would not
// have, so its writes are undone when the capture ends.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

namespace sim {

void begin_capture(c10::Stream stream);
// Returns the number of the new graph.
int64_t end_capture();
void replay_graph(int64_t graph);
void release_graph(int64_t graph);

bool is_capturing(c10::Stream stream);
// A stream that waits for captured work is captured from then on.
void join_capture(c10::Stream stream);

void capture_step(std::function<void()> step);
void undo_after_capture(const at::Tensor& about_to_be_written);

}  // namespace sim
