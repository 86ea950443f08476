// One allocation of device memory, and the accesses to it that later work could still race with.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "span.h"
#include "timeline.h"

namespace sim {

enum class Access { kRead, kWrite };

const char* verb(Access access);

class Block {
 public:
  // As under a caching allocator, the memory belongs to the stream that was current.
  Block(Span memory, c10::Stream owner);

  Span memory() const { return memory_; }
  c10::Device device() const { return allocated_.stream.device(); }

  // Reports any access by another stream that this one is not ordered after.
  void log(Span span, Access access, Moment moment, const std::string& work);
  // Reports any stream that could still be using the memory when its owner reuses it.
  void check_release() const;

  void record_stream(c10::Stream stream) { recorded_.insert(stream); }
  // A graph's memory is not handed to anything else, whichever stream replays it.
  void reserve_for_graph() { is_reserved_ = true; }

 private:
  struct Use {
    uint64_t tick = 0;
    std::string work;
  };
  struct History {
    Use last;
    std::map<std::pair<Span, Access>, Use> uses;
  };

  Span memory_;
  Moment allocated_;
  bool is_reserved_ = false;
  std::unordered_set<c10::Stream> recorded_;
  std::unordered_map<c10::Stream, History> histories_;
};

}  // namespace sim
