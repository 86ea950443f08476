#include "shared_file.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <system_error>

namespace anyzero {
namespace {

constexpr timespec kNap = {0, 50'000'000};  // how soon a sleeping rank notices a death or Ctrl-C
// A longer nap means that this process was suspended. The whole job may have been, so the rest of
// that time does not count towards the timeout.
constexpr double kLongestNapSeconds = 1;

constexpr char kGone[] =
    " died or left. Its output has the cause; a rank that printed nothing may have been killed for "
    "want of memory.";

// A rank holds a lock on the byte at its own index. The kernel drops the lock however the process
// ends, even if it lingers as a zombie, and forked children do not inherit it.
flock presence_lock(int rank) {
  flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

}  // namespace

void Counter::set(uint32_t count) {
  value = count;
  if (sleepers) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Unmap::operator()(char* memory) const { munmap(memory, bytes); }

SharedFile::SharedFile(int fd, Membership membership, Patience patience)
    : rank(membership.rank),
      ranks(membership.ranks),
      first_rank_(membership.first_rank),
      fd_(fd),
      patience_(std::move(patience)) {
  flock lock = presence_lock(rank);
  if (fcntl(fd, F_SETLK, &lock) != 0) {
    const int error = errno;
    close(fd);
    fail(error, "cannot join the shared memory");
  }
}

SharedFile::~SharedFile() { close(fd_); }

Mapped SharedFile::map(size_t offset, size_t bytes) const {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, offset);
  if (memory == MAP_FAILED) fail(errno, "cannot map the shared memory");
  return Mapped(static_cast<char*>(memory), {bytes});
}

void SharedFile::claim(size_t offset, size_t bytes) const {
  int error;
  while ((error = posix_fallocate(fd_, offset, bytes)) == EINTR) patience_.poll();
  if (error) fail(error, "cannot have " + std::to_string(bytes) + " more bytes of shared memory");
}

void SharedFile::give_back(size_t offset, size_t bytes) const {
  fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

void SharedFile::wait(Counter& counter, uint32_t count, const char* subject,
                      const std::function<std::vector<int>()>& late) const {
  if (counter.has_reached(count)) return;
  using Clock = std::chrono::steady_clock;
  const auto elapsed = [start = Clock::now()] {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  while (elapsed() < patience_.spin_seconds) {
    if (counter.has_reached(count)) return;
    relax();
  }
  for (double waited = 0, last_woken = 0;;) {
    ++counter.sleepers;
    syscall(SYS_futex, &counter.value, FUTEX_WAIT, count - 1, &kNap, nullptr, 0);
    --counter.sleepers;
    if (counter.has_reached(count)) return;
    const double now = elapsed();
    waited += std::min(now - last_woken, kLongestNapSeconds);
    last_woken = now;
    std::vector<int> absent, gone;
    for (const int peer : late()) {
      if (!is_present(peer)) absent.push_back(peer);
    }
    // A rank may do its part and leave between those two looks, so a third confirms a departure.
    const std::vector<int> still_late = late();
    std::set_intersection(absent.begin(), absent.end(), still_late.begin(), still_late.end(),
                          std::back_inserter(gone));
    if (!gone.empty()) blame(gone, subject, kGone);
    if (!still_late.empty() && waited > patience_.timeout_seconds) {
      blame(still_late, subject,
            " did not join it within " + std::to_string(int64_t(patience_.timeout_seconds)) +
                " s. If that is too short, give init_distributed a longer timeout.");
    }
    patience_.poll();
  }
}

void SharedFile::throw_if_gone(int peer, const char* subject) const {
  if (!is_present(peer)) blame({peer}, subject, kGone);
}

void SharedFile::throw_wrong_size(int peer, const char* subject, size_t sent,
                                  size_t expected) const {
  blame({peer}, subject,
        " sent " + std::to_string(sent) + " bytes, where " + std::to_string(expected) +
            " were expected. Both ends must give the same size and dtype.");
}

bool SharedFile::is_present(int peer) const {
  flock lock = presence_lock(peer);
  return fcntl(fd_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void SharedFile::blame(const std::vector<int>& peers, const char* subject,
                       const std::string& fault) const {
  std::string list;
  for (const int peer : peers) list += (list.empty() ? "rank " : " and rank ") + number_of(peer);
  throw PeerError("Rank " + number_of(rank) + " is in " + subject + ", but " + list + fault);
}

}  // namespace anyzero
