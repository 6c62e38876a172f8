// Fetching rows before they are needed. One head's rows lie far apart, often a page each, where the
// processor's own prefetcher does not follow.
#pragma once

#include "backends/cpu/kernel/tiles.hpp"

namespace regard::cpu::REGARD_ISA {

/// Asks for a line to be brought into the second-level cache. Any address is harmless.
inline void prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

/// The bytes that a row of the last axis spans; none if it has gaps, and is not worth fetching.
inline int row_bytes(const TensorView& tensor) {
  return tensor.strides[3] == 1 ? static_cast<int>(tensor.shape[3]) * size_of(tensor.dtype) : 0;
}

inline void prefetch_row(const std::byte* start, int bytes) {
  const auto skipped = static_cast<int>(reinterpret_cast<std::uintptr_t>(start) % kCacheLine);
  for (int byte = -skipped; byte < bytes; byte += kCacheLine) prefetch(start + byte);
}

/// A queue of rows, fetched a few at a time between products: all at once, they would stall.
class Prefetcher {
 public:
  void add(const std::byte* start, int bytes) { rows_[count_++] = {start, bytes}; }

  /// Spreads the queue over this many calls of `step`.
  void spread_over(int steps) { pace_ = divide_up(count_ - done_, std::max(steps, 1)); }

  void step() { fetch_until(std::min(done_ + pace_, count_)); }

  void finish() {
    fetch_until(count_);
    done_ = count_ = 0;
  }

 private:
  void fetch_until(int end) {
    for (int i = done_; i < end; ++i) prefetch_row(rows_[i].start, rows_[i].bytes);
    done_ = end;
  }

  struct Bytes {
    const std::byte* start;
    int bytes;
  };

  Bytes rows_[2 * kTileKeys + 2 * kMostTaskRows];  // Keys and values; queries and outputs.
  int count_ = 0;
  int done_ = 0;
  int pace_ = 0;
};

}  // namespace regard::cpu::REGARD_ISA
