#include "machine.h"

#include <algorithm>
#include <utility>

namespace sim {
namespace {

struct Machine {
  Settings settings;
  std::recursive_mutex mutex;
  std::vector<std::string> faults;
};

}  // namespace

Settings& settings() { return immortal<Machine>().settings; }

std::unique_lock<std::recursive_mutex> lock() {
  return std::unique_lock(immortal<Machine>().mutex);
}

void report(std::string fault) {
  const auto held = lock();
  auto& faults = immortal<Machine>().faults;
  if (std::ranges::find(faults, fault) == faults.end()) faults.push_back(std::move(fault));
}

std::vector<std::string> take_faults() {
  const auto held = lock();
  return std::exchange(immortal<Machine>().faults, {});
}

}  // namespace sim
