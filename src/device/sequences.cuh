// Reading a batch's index arrays on the device, where nothing has checked them.
#pragma once

#include <cstdint>

#include "device/ptx.cuh"
#include "regard/limits.hpp"
#include "regard/request.hpp"

namespace regard::device {

/// One axis of int32 or int64 indices; null if absent.
struct IndexArray {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool wide = false;

  static IndexArray of(const TensorView& view) {
    return {view ? view.data : nullptr, view.strides[0], view.dtype == DType::int64};
  }

  __device__ std::int64_t operator[](std::int64_t index) const {
    return wide ? static_cast<const std::int64_t*>(data)[index * stride]
                : static_cast<const std::int32_t*>(data)[index * stride];
  }

  __device__ void prefetch(std::int64_t index) const {
    if (data != nullptr)
      prefetch_to_l2(static_cast<const char*>(data) + index * stride * (wide ? 8 : 4));
  }

  /// The entry, forced into [0, most].
  __device__ int clamped(int index, int most) const {
    const std::int64_t value = (*this)[index];
    return value < 0 ? 0 : static_cast<int>(value < most ? value : most);
  }
};

struct Span {
  int start;
  int length;
};

static_assert(kMaxTokens <= (1 << 30) - 4096, "A position plus a window side must fit 32 bits.");

struct Sequences {
  IndexArray offsets;
  IndexArray starts;
  IndexArray lengths;
  int tokens = 0;

  static Sequences of(const regard::Sequences& side) {
    return {IndexArray::of(side.offsets), IndexArray::of(side.starts), IndexArray::of(side.lengths),
            static_cast<int>(side.tokens)};
  }

  __device__ void prefetch(std::int64_t sequence) const {
    offsets.prefetch(sequence);
    starts.prefetch(sequence);
    lengths.prefetch(sequence);
  }

  /// Lies within the token axis, whatever the arrays hold.
  __device__ Span span(int sequence) const {
    if (offsets.data != nullptr) {
      const int start = offsets.clamped(sequence, tokens);
      return {start, max(offsets.clamped(sequence + 1, tokens) - start, 0)};
    }
    const int start = starts.data == nullptr ? 0 : starts.clamped(sequence, tokens);
    const int room = tokens - start;
    return {start, lengths.data == nullptr ? room : lengths.clamped(sequence, room)};
  }
};

struct BatchSpans {
  Sequences queries;
  Sequences keys;
  int size = 0;

  static BatchSpans of(const Batch& batch) {
    return {Sequences::of(batch.queries), Sequences::of(batch.keys), static_cast<int>(batch.size)};
  }

  /// Called by every thread of a grid. The schedule reads the lengths in order, all blocks at
  /// about the same time, so without this each cache miss would stall them all.
  __device__ void prefetch() const {
    constexpr int kPerSector = 4;
    const std::int64_t sequence =
        (std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kPerSector;
    if (sequence >= size) return;
    queries.prefetch(sequence);
    keys.prefetch(sequence);
  }
};

/// For a `count` that is not negative.
constexpr int ceil_div(int count, int size) {
  return static_cast<int>((static_cast<unsigned>(count) + size - 1) / size);
}

}  // namespace regard::device
