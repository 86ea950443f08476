#include "queues.h"

#include <algorithm>
#include <cstring>

#include "prefetch.h"

namespace anyzero {
namespace {

// A message is a line that holds its size, and then its bytes, in whole lines.
constexpr size_t kLine = 64;
constexpr size_t kFirstRingBytes = 256 << 10;

constexpr size_t in_whole_lines(size_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

}  // namespace

// Where the next ring is, and the position at which it takes over.
struct Queues::Link {
  std::atomic<uint64_t> bytes;  // written last, and 0 until then
  uint64_t offset, first;
};

struct Queues::Queue {
  alignas(kLine) Counter sent;
  Link first_ring;
  alignas(kLine) std::atomic<uint64_t> read;  // the receiver's position
};

// A line that counts the bytes given to rings comes before the queues.
size_t Queues::file_bytes(int ranks) {
  return in_whole_pages(kLine + ranks * ranks * sizeof(Queue));
}

Queues::Queues(const SharedFile& file, size_t offset)
    : file_(file),
      rings_offset_(offset + file_bytes(file.ranks)),
      memory_(file.map(offset, file_bytes(file.ranks))),
      sending_(file.ranks),
      receiving_(file.ranks) {}

Queues::Queue& Queues::queue(int sender, int receiver) const {
  return reinterpret_cast<Queue*>(memory_.get() + kLine)[sender * file_.ranks + receiver];
}

Queues::Link& Queues::End::link(Queue& queue) const {
  return ring ? *reinterpret_cast<Link*>(ring.get()) : queue.first_ring;
}

void Queues::End::follow(const Link& link, const SharedFile& file) {
  Mapped next = file.map(link.offset, link.bytes);
  offset = link.offset, capacity = link.bytes - kLine, first = link.first;
  ring = std::move(next);
}

template <class Body>
void Queues::End::advance(size_t bytes, Body body) {
  const size_t start = (position - first) % capacity, count = std::min(bytes, capacity - start);
  body(ring.get() + kLine + start, 0, count);
  if (count < bytes) body(ring.get() + kLine, count, bytes - count);
  position += in_whole_lines(bytes);
}

void Queues::grow(End& end, Queue& queue, size_t least_capacity) {
  const size_t bytes =
      in_whole_pages(std::max({kFirstRingBytes, 2 * end.capacity, kLine + least_capacity}));
  auto& taken = *reinterpret_cast<std::atomic<uint64_t>*>(memory_.get());
  const size_t offset = rings_offset_ + taken.fetch_add(bytes);
  file_.claim(offset, bytes);
  // The receiver follows the link only for a message that is sent after this has returned.
  Link& link = end.link(queue);
  link.offset = offset, link.first = end.position;
  link.bytes = bytes;
  end.follow(link, file_);
}

void Queues::send(int peer, const char* message, size_t bytes) {
  End& end = sending_.at(peer);
  Queue& shared = queue(file_.rank, peer);
  const std::lock_guard lock(end.mutex);
  const size_t needed = kLine + in_whole_lines(bytes);
  if (end.position - std::max(end.first, shared.read.load()) + needed > end.capacity) {
    file_.throw_if_gone(peer, "a send");
    grow(end, shared, needed);
  }
  end.advance(sizeof bytes,
              [&](char* line, size_t, size_t) { std::memcpy(line, &bytes, sizeof bytes); });
  end.advance(bytes, [&](char* place, size_t done, size_t count) {
    copy_past_caches(place, message + done, count);
  });
  shared.sent.set(++end.messages);
}

void Queues::receive(int peer, char* message, size_t bytes) {
  End& end = receiving_.at(peer);
  Queue& shared = queue(peer, file_.rank);
  const std::lock_guard lock(end.mutex);
  const uint32_t number = end.messages + 1;
  file_.wait(shared.sent, number, "a receive", [&] {
    return shared.sent.has_reached(number) ? std::vector<int>() : std::vector{peer};
  });
  if (const Link& link = end.link(shared); link.bytes && link.first == end.position) {
    const size_t old_offset = end.offset, old_capacity = end.capacity;
    end.follow(link, file_);
    if (old_capacity) file_.give_back(old_offset, kLine + old_capacity);
  }
  size_t sent_bytes;
  end.advance(sizeof sent_bytes, [&](char* line, size_t, size_t) {
    std::memcpy(&sent_bytes, line, sizeof sent_bytes);
  });
  if (sent_bytes != bytes) file_.throw_wrong_size(peer, "a receive", sent_bytes, bytes);
  end.advance(bytes,
              [&](char* place, size_t done, size_t count) { copy(message + done, place, count); });
  end.messages = number;
  shared.read = end.position;
}

}  // namespace anyzero
