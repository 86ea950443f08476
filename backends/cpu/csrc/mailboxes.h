// Ranks on one host exchanging bounded messages, in rounds, through one shared file.
//
// In a round each rank fills its outbox, posts it, and waits until all have posted. A rank has two
// boxes and uses them in turn. To post round n + 1 it must have finished reading round n, so by the
// time anyone fills a box for round n + 2, nobody is still reading it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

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

class Mailboxes {
 public:
  static constexpr size_t kBoxBytes = 1 << 20;
  // What a rank believes that the round is part of. Ranks that disagree all throw.
  using Subject = char[56];

  static size_t file_bytes(int ranks);

  // Owns `fd` from here on. The file starts zeroed.
  Mailboxes(int fd, Membership membership, Patience patience);
  Mailboxes(const Mailboxes&) = delete;
  ~Mailboxes();

  const int rank, ranks;

  char* outbox() const { return box(rank, round_ + 1); }
  void exchange(const Subject& subject);
  const char* inbox(int sender) const { return box(sender, round_); }

 private:
  struct Header;

  Header& header(int owner) const;
  char* box(int owner, uint32_t round) const;
  std::string number_of(int peer) const { return std::to_string(first_rank_ + peer); }
  bool has_posted(int peer) const;
  bool is_present(int peer) const;
  void wait_for(int peer, const Subject& subject) const;
  void throw_if_hopeless(const Subject& subject, double waited_seconds) const;

  const int first_rank_, fd_;
  const Patience patience_;
  char* memory_;
  uint32_t round_ = 0;
};

}  // namespace anyzero
