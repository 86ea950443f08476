#include "transfers.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "host_watch.h"
#include "machine.h"
#include "pinned.h"

namespace sim {
namespace {

struct Transfer {
  Span host;
  Access access;
  Moment moment;
  std::shared_ptr<std::byte> allocation;
  // What a download will deliver, or what an upload's source must go on holding.
  std::vector<std::byte> bytes;
  bool source_must_stay;

  bool is_download() const { return access == Access::kWrite; }
  bool conflicts(Span span, Access other) const {
    return host.overlaps(span) && (is_download() || other == Access::kWrite);
  }
  std::string name() const {
    return c10::str("a non-blocking ", is_download() ? "download" : "upload", " on ",
                    name_of(moment.stream));
  }
};

std::vector<Transfer>& in_flight() { return immortal<std::vector<Transfer>>(); }

void check_source(Transfer& transfer) {
  if (!transfer.source_must_stay) return;
  if (std::memcmp(transfer.host.begin, transfer.bytes.data(), transfer.bytes.size()) == 0) return;
  transfer.source_must_stay = false;
  report(c10::str("Early write: the source of ", transfer.name(),
                  " changed before the host had waited for it."));
}

void poison_downloads() {
  for (const Transfer& transfer : in_flight()) {
    if (transfer.is_download()) transfer.host.poison();
  }
}

}  // namespace

void start_transfer(Span host, Access access, Moment moment, const std::function<void()>& copy) {
  const auto held = lock();
  Transfer started{
      host, access, moment, pinned_allocation(host.begin), {}, access == Access::kRead};
  for (Transfer& earlier : in_flight()) {
    if (!earlier.conflicts(host, access)) continue;
    if (!precedes(earlier.moment, moment.stream)) {
      report(c10::str("Missing wait: ", started.name(), " ", verb(access), " host memory that ",
                      earlier.name(), " ", verb(earlier.access), "."));
    }
    // The device itself changes these bytes, so a change no longer shows that the host did.
    check_source(earlier);
    earlier.source_must_stay = started.source_must_stay = false;
    if (earlier.is_download()) std::ranges::copy(earlier.bytes, earlier.host.begin);
  }
  copy();
  started.bytes = host.bytes();
  in_flight().push_back(std::move(started));
  poison_downloads();
  watch_host(true);
}

void land_transfers() {
  const auto held = lock();
  const auto has_landed = [](const Transfer& transfer) { return has_passed(transfer.moment); };
  for (Transfer& transfer : in_flight()) {
    if (!has_landed(transfer)) continue;
    check_source(transfer);
    if (transfer.is_download()) std::ranges::copy(transfer.bytes, transfer.host.begin);
  }
  if (std::erase_if(in_flight(), has_landed) == 0) return;
  poison_downloads();
  watch_host(!in_flight().empty());
}

void check_host_access(Span host, Access access, const std::string& work) {
  const auto held = lock();
  for (Transfer& transfer : in_flight()) {
    if (!transfer.conflicts(host, access)) continue;
    transfer.source_must_stay = false;
    report(c10::str(access == Access::kRead ? "Early read: " : "Early write: ", work,
                    " on the host ", verb(access), " memory that ", transfer.name(), " ",
                    verb(transfer.access), ". Wait for the copy first."));
  }
}

void check_upload_sources() {
  const auto held = lock();
  for (Transfer& transfer : in_flight()) check_source(transfer);
}

}  // namespace sim
