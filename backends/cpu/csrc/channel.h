// Communication between the ranks of one host. Collectives of any size go through the mailboxes in
// pieces, and messages between two ranks go through the queues.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "kernels.h"
#include "mailboxes.h"

namespace anyzero {

// A range of a vector: `count` elements from `start` on, which are `factor` times `values`.
struct Term {
  size_t start, count;
  const char* values;
  float factor;
};

// Sums are taken in fp32 and in rank order, so every rank and every run gets the same bits.
// In all_gather and reduce_scatter, `shard` may be this rank's slice of `whole`.
class Channel {
 public:
  static size_t file_bytes(int ranks);

  // Owns `fd` from here on.
  Channel(const Kernels& kernels, int fd, Membership membership, Patience patience);

  void all_gather(char* whole, const char* shard, size_t shard_bytes);
  void reduce_scatter(char* shard, const char* whole, size_t shard_length, Dtype dtype);
  // The same, for a whole that is `terms`, in order, and zeros between. It returns the shard's
  // norm.
  Norm reduce_terms(char* shard, const std::vector<Term>& terms, size_t shard_length, Dtype dtype);
  void all_reduce(char* values, size_t length, Dtype dtype);
  void broadcast(char* values, size_t bytes, int source);
  // Each buffer is a part for each rank, end to end.
  void all_to_all(char* output, const char* input, const std::vector<size_t>& output_bytes,
                  const std::vector<size_t>& input_bytes);

  // A send never waits. Messages between two ranks pair in order, whatever collectives come
  // between.
  void send(int peer, const char* message, size_t bytes);
  void receive(int peer, char* message, size_t bytes);

  void close();

 private:
  struct Connection;

  // Calls body(connection). If that throws, this rank leaves the group.
  template <class Body>
  void connected(Body body);

  // Calls body(mailboxes, start, count) for each piece of [0, length), and at least once. The body
  // may raise `length`.
  template <class Body>
  void in_pieces(const size_t& length, size_t piece, Body body);

  // Writes out `count` elements, from `start` on, of the vector that `terms` describe.
  void spell_out(char* output, const std::vector<Term>& terms, size_t start, size_t count,
                 Dtype dtype) const;

  // Sums what every rank posted at `offset`. This rank's own term is read from `own`.
  void sum_posted(const Mailboxes& mail, char* output, const char* own, size_t offset, size_t count,
                  Dtype dtype);

  const Kernels& kernels_;
  const size_t rank_, ranks_;
  std::vector<const void*> sources_;
  // One thread may send while another waits in a collective, so each call holds the connection.
  std::mutex connection_mutex_, rounds_mutex_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace anyzero
