#include "file_io.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "file_piece.h"
#include "per_process.h"

namespace anyzero {

// Transfers start in order. Each free thread takes the next piece of the oldest.
class Transfer::Queue : public PerProcess<Queue> {
 public:
  void add(Transfer& transfer) {
    const std::lock_guard lock(mutex_);
    for (; threads_ < kDepth; ++threads_) std::thread([this] { serve(); }).detach();
    waiting_.push_back(&transfer);
    work_added_.notify_one();
  }

  void wait(const Transfer& transfer) {
    std::unique_lock lock(mutex_);
    transfer_done_.wait(lock, [&] { return transfer.is_done_.load(); });
  }

 private:
  static constexpr int kDepth = 16;

  void serve() {
    PieceMover mover;
    std::unique_lock lock(mutex_);
    for (;;) {
      work_added_.wait(lock, [this] { return !waiting_.empty(); });
      Transfer& transfer = *waiting_.front();
      const FileRequest piece = piece_of(transfer.request_, transfer.handed_out_);
      const bool has_failed = transfer.outcome_ != 0;
      transfer.handed_out_ += piece.bytes;
      if (transfer.handed_out_ == transfer.request_.bytes) waiting_.pop_front();
      if (!waiting_.empty()) work_added_.notify_one();
      ++transfer.pieces_running_;
      lock.unlock();
      const int outcome = has_failed ? 0 : mover.move(piece);
      lock.lock();
      if (!transfer.outcome_) transfer.outcome_ = outcome;
      if (--transfer.pieces_running_ == 0 && transfer.handed_out_ == transfer.request_.bytes) {
        transfer.is_done_ = true;  // its owner may now free it
        transfer_done_.notify_all();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable work_added_, transfer_done_;
  std::deque<Transfer*> waiting_;
  int threads_ = 0;
};

Transfer::Transfer(const FileRequest& request)
    : request_(request), queue_(Queue::current()), is_done_(request.bytes == 0) {
  if (!is_done_) queue_.add(*this);
}

int Transfer::wait() {
  if (!is_done_) {
    if (queue_.is_inherited()) return ECANCELED;
    queue_.wait(*this);
  }
  return outcome_;
}

}  // namespace anyzero
