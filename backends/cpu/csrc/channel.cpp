#include "channel.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "prefetch.h"
#include "queues.h"

namespace anyzero {
namespace {

constexpr size_t kBoxBytes = Mailboxes::kBoxBytes;
// Up to this size an all-reduce is bound by latency, and every rank sums all of it in one round.
constexpr size_t kSmallBytes = 16 << 10;
// What is read twice goes in blocks that the L1 cache holds.
constexpr size_t kBlockBytes = 8 << 10;
// A larger output will have left the caches by the time that it is used.
constexpr size_t kCachedBytes = 8 << 20;

const char* name_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? "fp32" : dtype == Dtype::kBFloat16 ? "bf16" : "fp16";
}

}  // namespace

struct Channel::Connection {
  Connection(int fd, Membership membership, Patience patience)
      : file(fd, membership, std::move(patience)),
        mailboxes(file),
        queues(file, Mailboxes::file_bytes(file.ranks)) {}

  SharedFile file;
  Mailboxes mailboxes;
  Queues queues;
};

size_t Channel::file_bytes(int ranks) {
  return Mailboxes::file_bytes(ranks) + Queues::file_bytes(ranks);
}

Channel::Channel(const Kernels& kernels, int fd, Membership membership, Patience patience)
    : kernels_(kernels),
      rank_(membership.rank),
      ranks_(membership.ranks),
      sources_(membership.ranks),
      connection_(std::make_shared<Connection>(fd, membership, std::move(patience))) {}

void Channel::close() {
  const std::lock_guard lock(connection_mutex_);
  connection_.reset();
}

template <class Body>
void Channel::connected(Body body) {
  std::unique_lock lock(connection_mutex_);
  const std::shared_ptr<Connection> connection = connection_;
  lock.unlock();
  if (!connection) throw PeerError("This rank has left the group, after an error or a close.");
  try {
    body(*connection);
  } catch (...) {
    close();  // the ranks are out of step for good; leaving stops the others waiting
    throw;
  }
}

template <class Body>
void Channel::in_pieces(const size_t& length, size_t piece, Body body) {
  const std::lock_guard lock(rounds_mutex_);
  connected([&](Connection& connection) {
    size_t start = 0;
    do {
      body(connection.mailboxes, start, std::min(piece, length - start));
      start += piece;
    } while (start < length);
  });
}

void Channel::sum_posted(const Mailboxes& mail, char* output, const char* own, size_t offset,
                         size_t count, Dtype dtype) {
  for (size_t peer = 0; peer < ranks_; ++peer) sources_[peer] = mail.inbox(peer) + offset;
  sources_[rank_] = own;
  kernels_.sum(output, sources_.data(), ranks_, dtype, count);
}

void Channel::all_gather(char* whole, const char* shard, size_t shard_bytes) {
  Mailboxes::Subject subject = {};
  std::snprintf(subject, sizeof subject, "an all-gather of %zu bytes", shard_bytes * ranks_);
  in_pieces(shard_bytes, kBoxBytes, [&](Mailboxes& mail, size_t start, size_t bytes) {
    for (size_t done = 0; done < bytes; done += kBlockBytes) {
      const size_t block = std::min(kBlockBytes, bytes - done);
      copy(mail.outbox() + done, shard + start + done, block);
      copy(whole + rank_ * shard_bytes + start + done, shard + start + done, block);
    }
    mail.exchange(subject);
    for (size_t peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_) copy(whole + peer * shard_bytes + start, mail.inbox(peer), bytes);
    }
  });
}

void Channel::reduce_scatter(char* shard, const char* whole, size_t shard_length, Dtype dtype) {
  Mailboxes::Subject subject = {};
  std::snprintf(subject, sizeof subject, "a reduce-scatter of %zu %s", shard_length * ranks_,
                name_of(dtype));
  const size_t size = size_of(dtype), lot_bytes = kBoxBytes / ranks_ / 64 * 64;
  in_pieces(shard_length, lot_bytes / size, [&](Mailboxes& mail, size_t start, size_t count) {
    const auto meant_for = [&](size_t peer) {
      return whole + (peer * shard_length + start) * size;
    };
    for (size_t peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_) copy(mail.outbox() + peer * lot_bytes, meant_for(peer), count * size);
    }
    mail.exchange(subject);
    sum_posted(mail, shard + start * size, meant_for(rank_), rank_ * lot_bytes, count, dtype);
  });
}

void Channel::spell_out(char* output, const std::vector<Term>& terms, size_t start, size_t count,
                        Dtype dtype) const {
  const size_t size = size_of(dtype), stop = start + count;
  const auto is_before = [=](const Term& term) { return term.start + term.count <= start; };
  size_t done = start;
  for (auto term = std::partition_point(terms.begin(), terms.end(), is_before);
       term != terms.end() && term->start < stop; ++term) {
    const size_t first = std::max(term->start, start);
    const size_t last = std::min(term->start + term->count, stop);
    std::memset(output + (done - start) * size, 0, (first - done) * size);
    kernels_.multiply(output + (first - start) * size, term->values + (first - term->start) * size,
                      term->factor, dtype, last - first);
    done = last;
  }
  std::memset(output + (done - start) * size, 0, (stop - done) * size);
}

Norm Channel::reduce_terms(char* shard, const std::vector<Term>& terms, size_t shard_length,
                           Dtype dtype) {
  Mailboxes::Subject subject = {};
  std::snprintf(subject, sizeof subject, "a reduction of %zu %s", shard_length * ranks_,
                name_of(dtype));
  const size_t size = size_of(dtype), lot_bytes = kBoxBytes / ranks_ / 64 * 64;
  Norm norm;
  in_pieces(shard_length, lot_bytes / size, [&](Mailboxes& mail, size_t start, size_t count) {
    for (size_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      spell_out(mail.outbox() + peer * lot_bytes, terms, peer * shard_length + start, count, dtype);
    }
    mail.exchange(subject);
    for (size_t done = 0; done < count; done += kBlockBytes / size) {
      const size_t block = std::min(kBlockBytes / size, count - done);
      char* const sum = shard + (start + done) * size;
      alignas(64) char own[kBlockBytes];
      spell_out(own, terms, rank_ * shard_length + start + done, block, dtype);
      sum_posted(mail, sum, own, rank_ * lot_bytes + done * size, block, dtype);
      norm += kernels_.norm(sum, dtype, 0, block);
    }
  });
  return norm;
}

void Channel::all_reduce(char* values, size_t length, Dtype dtype) {
  Mailboxes::Subject subject = {};
  std::snprintf(subject, sizeof subject, "an all-reduce of %zu %s", length, name_of(dtype));
  const size_t size = size_of(dtype);
  in_pieces(length, kBoxBytes / size, [&](Mailboxes& mail, size_t start, size_t count) {
    char* piece = values + start * size;
    copy_past_caches(mail.outbox(), piece, count * size);
    mail.exchange(subject);
    if (ranks_ <= 2 || count * size <= kSmallBytes) {
      return sum_posted(mail, piece, piece, 0, count, dtype);
    }
    // Each rank sums one part, and a second round shares the parts.
    const auto edge = [&](size_t peer) { return count * peer / ranks_ * size; };
    const size_t mine = edge(rank_);
    sum_posted(mail, mail.outbox(), piece + mine, mine, (edge(rank_ + 1) - mine) / size, dtype);
    mail.exchange(subject);
    for (size_t peer = 0; peer < ranks_; ++peer) {
      copy(piece + edge(peer), mail.inbox(peer), edge(peer + 1) - edge(peer));
    }
  });
}

void Channel::broadcast(char* values, size_t total_bytes, int source) {
  Mailboxes::Subject subject = {};
  std::snprintf(subject, sizeof subject, "a broadcast of %zu bytes from %d", total_bytes, source);
  in_pieces(total_bytes, kBoxBytes, [&](Mailboxes& mail, size_t start, size_t bytes) {
    if (mail.file.rank == source) copy(mail.outbox(), values + start, bytes);
    mail.exchange(subject);
    if (mail.file.rank != source) copy(values + start, mail.inbox(source), bytes);
  });
}

void Channel::all_to_all(char* output, const char* input, const std::vector<size_t>& output_bytes,
                         const std::vector<size_t>& input_bytes) {
  const Mailboxes::Subject subject = "an all-to-all";
  std::vector<size_t> output_at(ranks_), input_at(ranks_);
  std::exclusive_scan(output_bytes.begin(), output_bytes.end(), output_at.begin(), size_t(0));
  std::exclusive_scan(input_bytes.begin(), input_bytes.end(), input_at.begin(), size_t(0));
  // A box has a lot for each other rank, which begins with a label. The first round's labels tell
  // every rank the longest of all the parts, and so how many rounds there are.
  struct alignas(64) Label {
    size_t bytes, longest;
  };
  const size_t lot_bytes = kBoxBytes / std::max<size_t>(ranks_ - 1, 1) / 64 * 64;
  const size_t piece = lot_bytes - sizeof(Label);
  const auto lot = [&](size_t from, size_t to) { return (to - (to > from)) * lot_bytes; };
  const bool stays_cached = output_at.back() + output_bytes.back() <= kCachedBytes;
  const auto deliver = stays_cached ? copy : copy_past_caches;
  size_t longest = 0;
  for (size_t peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_) longest = std::max(longest, input_bytes[peer]);
  }
  in_pieces(longest, piece, [&](Mailboxes& mail, size_t start, size_t) {
    const auto due = [&](size_t bytes) { return std::min(piece, bytes - std::min(start, bytes)); };
    for (size_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      char* const place = mail.outbox() + lot(rank_, peer);
      *reinterpret_cast<Label*>(place) = {input_bytes[peer], longest};
      copy_past_caches(place + sizeof(Label), input + input_at[peer] + start,
                       due(input_bytes[peer]));
    }
    mail.exchange(subject);
    for (size_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      const char* const place = mail.inbox(peer) + lot(peer, rank_);
      const Label label = *reinterpret_cast<const Label*>(place);
      if (label.bytes != output_bytes[peer]) {
        mail.file.throw_wrong_size(peer, subject, label.bytes, output_bytes[peer]);
      }
      longest = std::max(longest, label.longest);
      deliver(output + output_at[peer] + start, place + sizeof(Label), due(label.bytes));
    }
  });
  deliver(output + output_at[rank_], input + input_at[rank_], input_bytes[rank_]);
}

void Channel::send(int peer, const char* message, size_t bytes) {
  connected([&](Connection& connection) { connection.queues.send(peer, message, bytes); });
}

void Channel::receive(int peer, char* message, size_t bytes) {
  connected([&](Connection& connection) { connection.queues.receive(peer, message, bytes); });
}

}  // namespace anyzero
