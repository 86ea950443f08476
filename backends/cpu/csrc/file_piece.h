// How a request is cut into pieces, and how a thread moves one.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "file_io.h"

namespace anyzero {

constexpr size_t kPieceBytes = 1 << 20;

// Direct I/O moves only whole pages, so it never shares one with a cached head or tail.
inline size_t page_bytes() { return size_t(sysconf(_SC_PAGESIZE)); }

// The piece that starts `done` bytes into the request: whole pages of the file, or part of one.
inline FileRequest piece_of(const FileRequest& request, size_t done) {
  FileRequest piece = request;
  piece.offset += done;
  piece.memory += done;
  piece.bytes = std::min(request.bytes - done, kPieceBytes);
  if (request.direct_fd < 0) return piece;
  const size_t page = page_bytes(), past_boundary = piece.offset % page;
  if (past_boundary || piece.bytes < page) {
    piece.bytes = std::min(piece.bytes, page - past_boundary);
    piece.direct_fd = -1;
  } else {
    piece.bytes -= piece.bytes % page;
  }
  return piece;
}

// Each thread has its own.
class PieceMover {
 public:
  int move(const FileRequest& piece) {
    if (piece.direct_fd >= 0) {
      // Some files refuse direct I/O only when it is tried, and so does some pinned memory.
      const int outcome = move_directly(piece);
      if (outcome != EINVAL && outcome != EFAULT) return outcome;
    }
    return move_all(piece, piece.buffered_fd, piece.memory);
  }

 private:
  int move_directly(const FileRequest& piece) {
    if (reinterpret_cast<uintptr_t>(piece.memory) % page_bytes() == 0) {
      return move_all(piece, piece.direct_fd, piece.memory);
    }
    if (!aligned_) aligned_.reset(static_cast<char*>(aligned_alloc(page_bytes(), kPieceBytes)));
    if (!aligned_) return ENOMEM;
    if (piece.is_write) std::memcpy(aligned_.get(), piece.memory, piece.bytes);
    const int outcome = move_all(piece, piece.direct_fd, aligned_.get());
    if (!piece.is_write && !outcome) std::memcpy(piece.memory, aligned_.get(), piece.bytes);
    return outcome;
  }

  static int move_all(const FileRequest& piece, int fd, char* memory) {
    for (size_t done = 0; done < piece.bytes;) {
      const size_t left = piece.bytes - done;
      const ssize_t moved = piece.is_write ? pwrite(fd, memory + done, left, piece.offset + done)
                                           : pread(fd, memory + done, left, piece.offset + done);
      if (moved == 0) return piece.is_write ? ENOSPC : kEndOfFile;
      if (moved < 0 && errno != EINTR) return errno;
      if (moved > 0) done += moved;
    }
    return 0;
  }

  std::unique_ptr<char, void (*)(void*)> aligned_{nullptr, std::free};
};

}  // namespace anyzero
