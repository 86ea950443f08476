// The file in memory that the ranks of one host share, and how one of them waits for another.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace anyzero {

struct PeerError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Membership {
  int rank, ranks;
  int first_rank;  // what the whole group calls this host's rank 0, for messages
};

struct Patience {
  double spin_seconds, timeout_seconds;
  std::function<void()> poll;  // runs now and then during a long wait, and may throw to end it
};

// A count in shared memory, which one rank raises and others wait for. It may wrap around.
struct Counter {
  std::atomic<uint32_t> value, sleepers;

  void set(uint32_t count);
  bool has_reached(uint32_t count) const { return int32_t(value - count) >= 0; }
};

struct Unmap {
  size_t bytes;
  void operator()(char* memory) const;
};
using Mapped = std::unique_ptr<char, Unmap>;

// Rounds up to a size that any machine's pages divide.
constexpr size_t in_whole_pages(size_t bytes) { return (bytes + 0xFFFF) & ~size_t(0xFFFF); }

class SharedFile {
 public:
  // Owns `fd` from here on. The file starts zeroed.
  SharedFile(int fd, Membership membership, Patience patience);
  SharedFile(const SharedFile&) = delete;
  ~SharedFile();

  const int rank, ranks;

  Mapped map(size_t offset, size_t bytes) const;
  // Gives a range its memory, growing the file if need be. Without this, a shortage is a SIGBUS.
  void claim(size_t offset, size_t bytes) const;
  void give_back(size_t offset, size_t bytes) const;

  std::string number_of(int peer) const { return std::to_string(first_rank_ + peer); }

  // Waits for a counter that is at `count - 1` or beyond. `late` lists the ranks that have yet to
  // do their part of `subject`. It throws if one of them has gone, or at the timeout.
  void wait(Counter& counter, uint32_t count, const char* subject,
            const std::function<std::vector<int>()>& late) const;
  void throw_if_gone(int peer, const char* subject) const;
  [[noreturn]] void throw_wrong_size(int peer, const char* subject, size_t sent,
                                     size_t expected) const;

 private:
  bool is_present(int peer) const;
  [[noreturn]] void blame(const std::vector<int>& peers, const char* subject,
                          const std::string& fault) const;

  const int first_rank_, fd_;
  const Patience patience_;
};

}  // namespace anyzero
