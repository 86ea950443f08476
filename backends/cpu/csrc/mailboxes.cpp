#include "mailboxes.h"

#include <cstring>

namespace anyzero {

struct alignas(128) Mailboxes::Header {
  Counter posted;
  Subject subjects[2];
};

size_t Mailboxes::file_bytes(int ranks) {
  return in_whole_pages(ranks * sizeof(Header)) + 2 * ranks * kBoxBytes;
}

Mailboxes::Mailboxes(const SharedFile& file)
    : file(file), memory_(file.map(0, file_bytes(file.ranks))) {}

Mailboxes::Header& Mailboxes::header(int owner) const {
  return reinterpret_cast<Header*>(memory_.get())[owner];
}

char* Mailboxes::box(int owner, uint32_t round) const {
  return memory_.get() + file_bytes(file.ranks) - (2 * owner + round % 2 + 1) * kBoxBytes;
}

void Mailboxes::exchange(const Subject& subject) {
  Header& mine = header(file.rank);
  std::memcpy(mine.subjects[++round_ % 2], subject, sizeof(Subject));
  mine.posted.set(round_);
  for (int peer = 0; peer < file.ranks; ++peer) {
    file.wait(header(peer).posted, round_, subject, [this] { return late_ranks(); });
  }
  for (int peer = 0; peer < file.ranks; ++peer) {
    const Subject& theirs = header(peer).subjects[round_ % 2];
    if (std::strncmp(theirs, subject, sizeof(Subject)) != 0) {
      throw PeerError("Rank " + file.number_of(file.rank) + " is in " + subject + ", but rank " +
                      file.number_of(peer) + " is in " + theirs +
                      ". All ranks must make the same calls in the same order.");
    }
  }
}

std::vector<int> Mailboxes::late_ranks() const {
  std::vector<int> late;
  for (int peer = 0; peer < file.ranks; ++peer) {
    if (!header(peer).posted.has_reached(round_)) late.push_back(peer);
  }
  return late;
}

}  // namespace anyzero
