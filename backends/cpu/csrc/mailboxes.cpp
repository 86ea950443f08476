#include "mailboxes.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>
#include <system_error>

namespace anyzero {

struct alignas(128) Mailboxes::Header {
  std::atomic<uint32_t> posted;
  std::atomic<uint32_t> sleepers;
  Subject subjects[2];
};

namespace {

constexpr size_t kPage = 4096;
constexpr timespec kNap = {0, 50'000'000};  // how soon a sleeping rank notices a death or Ctrl-C
// A longer nap means that this process was suspended. The whole job may have been, so the rest of
// that time does not count towards the timeout.
constexpr double kLongestNapSeconds = 1;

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

}  // namespace

size_t Mailboxes::file_bytes(int ranks) {
  const size_t headers = (ranks * sizeof(Header) + kPage - 1) / kPage * kPage;
  return headers + 2 * ranks * kBoxBytes;
}

Mailboxes::Mailboxes(int fd, Membership membership, Patience patience)
    : rank(membership.rank),
      ranks(membership.ranks),
      first_rank_(membership.first_rank),
      fd_(fd),
      patience_(std::move(patience)) {
  flock lock = presence_lock(rank);
  void* mapped = fcntl(fd, F_SETLK, &lock) != 0
                     ? MAP_FAILED
                     : mmap(nullptr, file_bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) {
    const int error = errno;
    close(fd);
    throw std::system_error(error, std::generic_category(), "cannot join the shared memory");
  }
  memory_ = static_cast<char*>(mapped);
}

Mailboxes::~Mailboxes() {
  munmap(memory_, file_bytes(ranks));
  close(fd_);
}

Mailboxes::Header& Mailboxes::header(int owner) const {
  return reinterpret_cast<Header*>(memory_)[owner];
}

char* Mailboxes::box(int owner, uint32_t round) const {
  return memory_ + file_bytes(ranks) - (2 * owner + round % 2 + 1) * kBoxBytes;
}

void Mailboxes::exchange(const Subject& subject) {
  Header& mine = header(rank);
  std::memcpy(mine.subjects[++round_ % 2], subject, sizeof(Subject));
  mine.posted = round_;
  if (mine.sleepers) syscall(SYS_futex, &mine.posted, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  for (int peer = 0; peer < ranks; ++peer) wait_for(peer, subject);
  for (int peer = 0; peer < ranks; ++peer) {
    const Subject& theirs = header(peer).subjects[round_ % 2];
    if (std::strncmp(theirs, subject, sizeof(Subject)) != 0) {
      throw PeerError("Rank " + number_of(rank) + " is in " + subject + ", but rank " +
                      number_of(peer) + " is in " + theirs +
                      ". All ranks must make the same calls in the same order.");
    }
  }
}

bool Mailboxes::has_posted(int peer) const { return int32_t(header(peer).posted - round_) >= 0; }

bool Mailboxes::is_present(int peer) const {
  flock lock = presence_lock(peer);
  return fcntl(fd_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Mailboxes::wait_for(int peer, const Subject& subject) const {
  if (has_posted(peer)) return;
  using Clock = std::chrono::steady_clock;
  const auto elapsed = [start = Clock::now()] {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  while (elapsed() < patience_.spin_seconds) {
    if (has_posted(peer)) return;
    relax();
  }
  Header& theirs = header(peer);
  for (double waited = 0, last_woken = 0;;) {
    ++theirs.sleepers;
    syscall(SYS_futex, &theirs.posted, FUTEX_WAIT, round_ - 1, &kNap, nullptr, 0);
    --theirs.sleepers;
    if (has_posted(peer)) return;
    const double now = elapsed();
    waited += std::min(now - last_woken, kLongestNapSeconds);
    last_woken = now;
    throw_if_hopeless(subject, waited);
    patience_.poll();
  }
}

void Mailboxes::throw_if_hopeless(const Subject& subject, double waited_seconds) const {
  std::string late, gone;
  for (int peer = 0; peer < ranks; ++peer) {
    if (has_posted(peer)) continue;
    // It may post and leave between the two looks, so a departure is confirmed by a third.
    const bool present = is_present(peer);
    if (has_posted(peer)) continue;
    std::string& list = present ? late : gone;
    list += (list.empty() ? "rank " : " and rank ") + number_of(peer);
  }
  const std::string waiter = "Rank " + number_of(rank) + " is in " + subject + ", but ";
  if (!gone.empty()) {
    throw PeerError(waiter + gone +
                    " died or left. Its output has the cause; a rank that printed nothing may have "
                    "been killed for want of memory.");
  }
  if (!late.empty() && waited_seconds > patience_.timeout_seconds) {
    throw PeerError(waiter + late + " did not join it within " +
                    std::to_string(int64_t(patience_.timeout_seconds)) +
                    " s. If that is too short, give init_distributed a longer timeout.");
  }
}

}  // namespace anyzero
