// Reading a batch's index arrays on the device, where nothing has checked them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "gpu/arch/sm80.cuh"
#include "gpu/arch/warp.cuh"
#include "regard/limits.hpp"
#include "regard/request.hpp"

namespace regard::gpu {

/// For a `count` that is not negative.
constexpr int ceil_div(int count, int size) {
  return static_cast<int>((static_cast<unsigned>(count) + size - 1) / size);
}

enum class Read : std::uint8_t { through_l1, past_l1 };

/// One axis of int32 or int64 indices; null if absent.
struct IndexArray {
  const std::byte* data = nullptr;
  std::int64_t stride = 0;  // In bytes.
  bool wide = false;

  static IndexArray of(const TensorView& view) {
    return {static_cast<const std::byte*>(view ? view.data : nullptr),
            view.strides[0] * size_of(view.dtype), view.dtype == DType::int64};
  }

  __device__ const std::byte* at(std::int64_t index) const { return data + index * stride; }

  __device__ void prefetch(std::int64_t index) const {
    if (data != nullptr) prefetch_to_l2(at(index));
  }

  /// The entry, or `absent` if there is no array, forced into [0, most]. It has no branch, so that
  /// several such loads are in flight together.
  template <Read kRead = Read::through_l1>
  __device__ int clamped(int index, int most, int absent = 0) const {
    const auto* words = reinterpret_cast<const int*>(at(index));
    const auto word = [words](int n) {
      return kRead == Read::past_l1 ? __ldcg(words + n) : words[n];
    };
    const int low = data == nullptr ? absent : word(0);
    const int high = wide && data != nullptr ? word(1) : low >> 31;
    const unsigned magnitude = high == 0 ? low : ~0U;
    return high < 0 ? 0 : static_cast<int>(min(magnitude, static_cast<unsigned>(most)));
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

  /// Counts tokens over the whole array.
  __device__ std::int64_t flat_token(int sequence, int token) const {
    return offsets.data == nullptr ? std::int64_t{sequence} * tokens + token : token;
  }

  /// Lies within the token axis, whatever the arrays hold.
  template <Read kRead = Read::through_l1>
  __device__ Span span(int sequence) const {
    const bool ragged = offsets.data != nullptr;
    const int start = (ragged ? offsets : starts).clamped<kRead>(sequence, tokens);
    const int next =
        (ragged ? offsets : lengths).clamped<kRead>(sequence + (ragged ? 1 : 0), tokens, tokens);
    return {start, ragged ? max(next - start, 0) : min(next, tokens - start)};
  }
};

struct BatchSpans {
  static constexpr int kPerSector = 4;  // Entries, if they are int64.

  Sequences queries;
  Sequences keys;
  int size = 0;

  static BatchSpans of(const Batch& batch) {
    return {Sequences::of(batch.queries), Sequences::of(batch.keys), static_cast<int>(batch.size)};
  }

  /// Of a batch that is not empty.
  int mean_queries() const {
    return queries.offsets.data == nullptr ? queries.tokens : ceil_div(queries.tokens, size);
  }

  /// Called by every thread of a grid. The schedule reads the lengths in order, all blocks at
  /// about the same time, so without this each cache miss would stall them all.
  __device__ void prefetch() const {
    const unsigned sequence = (blockIdx.x * blockDim.x + threadIdx.x) * kPerSector;
    if (sequence >= size) return;
    queries.prefetch(sequence);
    keys.prefetch(sequence);
  }

  /// Called by a warp. Starts bringing into L1 the lengths of 128 sequences from `first` on, by
  /// copying some to a word of shared memory that is never read.
  __device__ void warm(int first, SharedAddress discarded) const {
    const int sequence = first + kPerSector * lane_index();
    const auto copy = [&](const IndexArray& array) {
      if (array.data != nullptr && sequence < size)
        copy_word_through_l1(discarded, array.at(sequence));
    };
    for (const Sequences* side : {&queries, &keys}) {
      copy(side->offsets);
      copy(side->starts);
      copy(side->lengths);
    }
    __syncwarp();
  }
};

}  // namespace regard::gpu
