// Reads and writes in the background. Threads make the queue deep, which needs no library, and
// works in containers, most of which forbid io_uring.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace anyzero {

struct FileRequest {
  bool is_write;
  int buffered_fd;
  int direct_fd;  // the same file, opened for direct I/O, or -1
  int64_t offset;
  char* memory;
  size_t bytes;
};

// An outcome is 0, an errno, or this. `anyzero.hal.ops.files` has the same value.
constexpr int kEndOfFile = -1;

// It starts at once. The descriptors and the memory must outlast it.
class Transfer {
 public:
  explicit Transfer(const FileRequest&);
  Transfer(const Transfer&) = delete;
  ~Transfer() { wait(); }

  // The outcome. A forked child inherits no unfinished transfer, so there it is ECANCELED.
  int wait();

 private:
  class Queue;

  const FileRequest request_;
  Queue& queue_;
  size_t handed_out_ = 0, pieces_running_ = 0;  // bytes, and pieces; the queue's mutex guards both
  int outcome_ = 0;
  std::atomic<bool> is_done_;
};

}  // namespace anyzero
