#include "block.h"

#include "machine.h"

namespace sim {

const char* verb(Access access) { return access == Access::kWrite ? "writes" : "reads"; }

Block::Block(Span memory, c10::Stream owner) : memory_(memory), allocated_(latest(owner)) {}

void Block::log(Span span, Access access, Moment moment, const std::string& work) {
  const auto held = lock();
  bool raced = false;
  for (auto& [stream, history] : histories_) {
    if (precedes({stream, history.last.tick}, moment.stream)) continue;
    for (const auto& [place, use] : history.uses) {
      const auto [other_span, other_access] = place;
      const bool both_read = access == Access::kRead && other_access == Access::kRead;
      if (both_read || !span.overlaps(other_span) || precedes({stream, use.tick}, moment.stream)) {
        continue;
      }
      raced = true;
      report(c10::str("Missing wait: ", work, " on ", name_of(moment.stream), " ", verb(access),
                      " memory that ", use.work, " on ", name_of(stream), " ", verb(other_access),
                      "."));
    }
  }
  if (!raced && !is_reserved_ && !precedes(allocated_, moment.stream)) {
    report(c10::str("Reused while in use: ", work, " on ", name_of(moment.stream), " ",
                    verb(access), " memory allocated on ", name_of(allocated_.stream),
                    ", whose earlier work may still be using it. Wait for that stream first."));
  }
  History& history = histories_[moment.stream];
  if (has_passed({moment.stream, history.last.tick})) history.uses.clear();
  history.last = history.uses[{span, access}] = {moment.tick, work};
}

void Block::check_release() const {
  const auto held = lock();
  if (is_reserved_) return;
  for (const auto& [stream, history] : histories_) {
    if (recorded_.contains(stream) || precedes({stream, history.last.tick}, allocated_.stream)) {
      continue;
    }
    report(c10::str("Freed while in use: ", history.last.work, " on ", name_of(stream),
                    " may still be using memory that went back to ", name_of(allocated_.stream),
                    ". Wait before freeing it, or call record_stream."));
  }
}

}  // namespace sim
