// Ranks on one host exchanging bounded messages, in rounds, at the start of their shared file.
//
// In a round each rank fills its outbox, posts it, and waits until all have posted. A rank has two
// boxes and uses them in turn. To post round n + 1 it must have finished reading round n, so by the
// time anyone fills a box for round n + 2, nobody is still reading it.
#pragma once

#include "shared_file.h"

namespace anyzero {

class Mailboxes {
 public:
  static constexpr size_t kBoxBytes = 1 << 20;
  // What a rank believes that the round is part of. Ranks that disagree all throw.
  using Subject = char[56];

  static size_t file_bytes(int ranks);

  explicit Mailboxes(const SharedFile& file);

  const SharedFile& file;

  char* outbox() const { return box(file.rank, round_ + 1); }
  void exchange(const Subject& subject);
  const char* inbox(int sender) const { return box(sender, round_); }

 private:
  struct Header;

  Header& header(int owner) const;
  char* box(int owner, uint32_t round) const;
  std::vector<int> late_ranks() const;

  const Mapped memory_;
  uint32_t round_ = 0;
};

}  // namespace anyzero
