// Not OpenMP, because a second OpenMP runtime beside torch's aborts the process on some systems.
#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "per_process.h"

namespace anyzero {
namespace {

class ThreadPool : public PerProcess<ThreadPool> {
 public:
  void run(size_t count, int helpers, const std::function<void(size_t)>& task) {
    const std::lock_guard one_job_at_a_time(job_mutex_);
    std::unique_lock lock(mutex_);
    for (; started_ < helpers; ++started_) std::thread([this] { serve(); }).detach();
    task_ = &task;
    count_ = count;
    next_ = 0;
    openings_ = helpers;
    lock.unlock();
    job_posted_.notify_all();
    take_tasks();
    lock.lock();
    openings_ = 0;  // a helper that has not woken yet is not waited for
    helpers_done_.wait(lock, [this] { return working_ == 0; });
  }

 private:
  void take_tasks() {
    for (size_t index = next_++; index < count_; index = next_++) (*task_)(index);
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      job_posted_.wait(lock, [this] { return openings_ > 0; });
      --openings_;
      ++working_;
      lock.unlock();
      take_tasks();
      lock.lock();
      if (--working_ == 0) helpers_done_.notify_one();
    }
  }

  std::mutex job_mutex_, mutex_;
  std::condition_variable job_posted_, helpers_done_;
  const std::function<void(size_t)>* task_ = nullptr;
  size_t count_ = 0;
  std::atomic<size_t> next_{0};
  int started_ = 0, openings_ = 0, working_ = 0;
};

}  // namespace

void parallel_for(size_t count, int threads, const std::function<void(size_t)>& task) {
  if (count > 1 && threads > 1) {
    return ThreadPool::current().run(count, int(std::min<size_t>(threads, count)) - 1, task);
  }
  for (size_t index = 0; index < count; ++index) task(index);
}

}  // namespace anyzero
