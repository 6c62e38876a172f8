// Lists of rows in the caller's memory, and fetching them before they are needed. One head's rows
// lie far apart, often a page each, where the processor's own prefetcher does not follow.
#pragma once

#include "backends/cpu/kernel/formats.hpp"

namespace regard::cpu::REGARD_ISA {

enum class Cache : std::uint8_t { second = 2, first = 3 };  // As `__builtin_prefetch` counts.

/// Any address is harmless.
template <Cache kCache = Cache::second>
void prefetch(const std::byte* address) {
  __builtin_prefetch(address, 0, static_cast<int>(kCache));
}

/// Rows of q, k, v or out: the same addresses serve every KV head, at an offset.
struct Rows {
  Rows() = default;
  Rows(const TensorView& tensor, const std::byte* const* starts, int count, std::int64_t head)
      : starts(starts),
        offset(head * tensor.strides[2] * size_of(tensor.dtype)),
        stride(tensor.strides[3]),
        count(count),
        size(static_cast<int>(tensor.shape[3])),
        span(stride == 1 ? size * size_of(tensor.dtype) : 0),
        dtype(tensor.dtype) {}

  const std::byte* operator[](int i) const { return starts[i] + offset; }

  template <Cache kCache>
  void fetch(int i) const {
    const std::byte* start = (*this)[i];
    const auto skipped = static_cast<int>(reinterpret_cast<std::uintptr_t>(start) % kCacheLine);
    for (int byte = -skipped; byte < span; byte += kCacheLine) prefetch<kCache>(start + byte);
  }

  /// Row i, for a reader that goes on through the list: asks for a later row meanwhile.
  const std::byte* next(int i) const {
    constexpr int kLead = 8;
    if (i + kLead < count) fetch<Cache::first>(i + kLead);
    return (*this)[i];
  }

  const std::byte* const* starts = nullptr;
  std::ptrdiff_t offset = 0;
  std::ptrdiff_t stride = 1;  // Between a row's elements.
  int count = 0;
  int size = 0;
  int span = 0;  // A row's bytes; none if it has gaps, and so is not worth fetching.
  DType dtype = DType::float32;
};

/// Converts `count` rows, from `first` on, to float32. Takes `rows` by value, so that the compiler
/// need not reload it after every store.
inline void read_rows(Rows rows, int first, int count, float* to, std::ptrdiff_t pitch) {
  with_format(rows.dtype, [&](auto format) {
    for (int i = 0; i < count; ++i) {
      read_row<format()>(rows.next(first + i), rows.stride, rows.size, to + i * pitch);
    }
  });
}

/// A queue of rows, fetched a few at a time between products: all at once, they would stall.
class Prefetcher {
 public:
  void add(const Rows& rows) {
    lists_[added_++] = rows;
    waiting_ += rows.count;
  }

  /// Spreads the queue over at most this many calls of `step`.
  void spread_over(int steps) {
    constexpr int kLeastPace =
        8;  // A prefetch waits for its page-table walk; several walks overlap.
    pace_ = std::max(kLeastPace, divide_up(waiting_, std::max(steps, 1)));
  }

  void step(int steps = 1) {
    if (waiting_ != 0) fetch(std::min(steps * pace_, waiting_));
  }

  void finish() {
    fetch(waiting_);
    added_ = list_ = row_ = 0;
  }

 private:
  void fetch(int count) {
    waiting_ -= count;
    for (; count != 0; --count) {
      lists_[list_].fetch<Cache::second>(row_);
      if (++row_ == lists_[list_].count) {
        ++list_;
        row_ = 0;
      }
    }
  }

  Rows lists_[4];  // At most one each of q, k, v and out; none is empty.
  int added_ = 0;
  int list_ = 0;
  int row_ = 0;
  int waiting_ = 0;
  int pace_ = 0;
};

}  // namespace regard::cpu::REGARD_ISA
