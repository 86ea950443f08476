#pragma once

#include <unistd.h>

#include <atomic>

namespace anyzero {

// The base of a pool of threads. Pools are never freed: their threads sleep through exit, and a
// forked child starts a new one.
template <class Pool>
class PerProcess {
 public:
  static Pool& current() {
    static std::atomic<Pool*> pool{new Pool};
    if (pool.load()->is_inherited()) pool = new Pool;
    return *pool;
  }

  // If so, it has no threads, and its locks may never be released.
  bool is_inherited() const { return owner_ != getpid(); }

 private:
  const pid_t owner_ = getpid();
};

}  // namespace anyzero
