// A queue of messages from each rank of a host to each other one, in their shared file.
//
// A send copies its message into the queue's ring and is then over, so a message never waits for a
// sender that has gone on computing. Where the ring lacks room, the sender adds a larger one to the
// file and links the old one to it. The receiver frees the old one when it follows that link.
#pragma once

#include <mutex>

#include "shared_file.h"

namespace anyzero {

class Queues {
 public:
  // What they need at first. A queue has no ring until its first message.
  static size_t file_bytes(int ranks);

  // They have the file from `offset` on.
  Queues(const SharedFile& file, size_t offset);

  void send(int peer, const char* message, size_t bytes);
  void receive(int peer, char* message, size_t bytes);

 private:
  struct Link;
  struct Queue;

  // One rank's end of a queue. A position counts every byte that has ever been in the queue.
  struct End {
    std::mutex mutex;
    Mapped ring;  // a link to the next, and then `capacity` bytes
    size_t offset = 0, capacity = 0;
    uint64_t first = 0, position = 0;
    uint32_t messages = 0;

    Link& link(Queue& queue) const;
    void follow(const Link& link, const SharedFile& file);
    // Calls body(place, done, count) for each run of the next bytes, and moves past them.
    template <class Body>
    void advance(size_t bytes, Body body);
  };

  Queue& queue(int sender, int receiver) const;
  void grow(End& end, Queue& queue, size_t least_capacity);

  const SharedFile& file_;
  const size_t rings_offset_;
  const Mapped memory_;
  std::vector<End> sending_, receiving_;
};

}  // namespace anyzero
