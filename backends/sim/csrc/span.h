// The bytes that a tensor covers.
#pragma once

#include <ATen/core/Tensor.h>

#include <compare>
#include <cstddef>
#include <cstring>
#include <vector>

namespace sim {

struct Span {
  std::byte* begin = nullptr;
  std::byte* end = nullptr;

  size_t size() const { return end - begin; }
  bool overlaps(Span other) const { return begin < other.end && other.begin < end; }
  std::vector<std::byte> bytes() const { return {begin, end}; }
  // All ones is NaN in every floating-point type, so a value that was never written shows.
  void poison() const { std::memset(begin, 0xFF, size()); }
  auto operator<=>(const Span&) const = default;
};

// From the first element to the last, with any gaps between them.
inline Span span_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  size_t elements = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
  auto* base = static_cast<std::byte*>(tensor.storage().data_ptr().get());
  auto* first = base + tensor.storage_offset() * tensor.itemsize();
  return {first, first + elements * tensor.itemsize()};
}

}  // namespace sim
