#include "codec.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "thread_pool.h"

namespace anyzero {
namespace {

constexpr size_t kTaskLength = 1 << 16;

// Calls run(begin, end) for ranges of the whole blocks, on several threads.
template <class Run>
void for_whole_blocks(const CodecCall& call, int threads, Run run) {
  const size_t blocks = call.length / call.block_size, per_task = kTaskLength / call.block_size;
  parallel_for((blocks + per_task - 1) / per_task, threads, [&](size_t index) {
    run(index * per_task, std::min((index + 1) * per_task, blocks));
  });
}

// A short last block, copied and padded with zeros, so that the kernels see only whole ones.
class LastBlock {
 public:
  explicit LastBlock(const CodecCall& whole)
      : start(whole.length / whole.block_size * whole.block_size),
        call(whole),
        values_(static_cast<char*>(whole.values) + start * size_of(whole.dtype)),
        bytes_((whole.length - start) * size_of(whole.dtype)),
        padded_(whole.block_size * size_of(whole.dtype)) {
    std::memcpy(padded_.data(), values_, bytes_);
    call.values = padded_.data();
    with_code(call.code, [&](auto code) {
      call.records += start / call.block_size * record_bytes<decltype(code)>(call.block_size);
    });
  }

  void copy_back() const { std::memcpy(values_, padded_.data(), bytes_); }

  const int64_t start;
  CodecCall call;

 private:
  char* values_;
  size_t bytes_;
  std::vector<char> padded_;
};

}  // namespace

void encode(const Kernels& kernels, int threads, const CodecCall& call, Rounding rounding) {
  const auto run = kernels.codec->encode;
  for_whole_blocks(call, threads,
                   [&](size_t begin, size_t end) { run(call, rounding, begin, end); });
  if (call.length % call.block_size == 0) return;
  const LastBlock last(call);
  rounding.offset += uint32_t(last.start);
  run(last.call, rounding, 0, 1);
}

void decode(const Kernels& kernels, int threads, const CodecCall& call, Decoding decoding) {
  const auto run = kernels.codec->decode;
  for_whole_blocks(call, threads,
                   [&](size_t begin, size_t end) { run(call, decoding, begin, end); });
  if (call.length % call.block_size == 0) return;
  const LastBlock last(call);
  run(last.call, decoding, 0, 1);
  last.copy_back();
}

}  // namespace anyzero
