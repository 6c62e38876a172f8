// Which keys a query sees.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/attention/array.cuh"
#include "gpu/attention/sequences.cuh"
#include "regard/limits.hpp"
#include "regard/request.hpp"

namespace regard::gpu {

/// Half-open; empty if `end <= begin`.
struct KeyRange {
  int begin;
  int end;
};

/// A band around the diagonal: no mask, causal masks and windows are all one.
struct BandMask {
  int left;
  int right;

  static BandMask of(const Window& window, bool causal) {
    const auto side = [](std::int64_t reach) {
      return reach == Window::kUnbounded
                 ? kMaxTokens
                 : static_cast<int>(std::min<std::int64_t>(reach, kMaxTokens));
    };
    return {side(window.left), causal ? 0 : side(window.right)};
  }

  __device__ KeyRange seen_by(int position, int keys) const {
    return {max(position - left, 0), min(position + right + 1, keys)};
  }

  /// The keys that some query at positions `first` to `last` sees.
  __device__ KeyRange seen_by_any(int first, int last, int keys) const {
    return {seen_by(first, keys).begin, seen_by(last, keys).end};
  }

  /// The keys that all of them see.
  __device__ KeyRange seen_by_all(int first, int last, int keys) const {
    return {seen_by(last, keys).begin, seen_by(first, keys).end};
  }
};

/// The band, and `prefix_ranges`: a query also sees each range that it stands in.
struct Visibility {
  BandMask band;
  Array prefix_ranges;
  int prefix_count;

  static Visibility of(const Request& request) {
    const Batch& batch = request.batch;
    return {BandMask::of(batch.window, request.config.causal), Array::of(batch.prefix_ranges),
            static_cast<int>(batch.prefix_ranges.shape[1])};
  }

  /// The keys that some query at positions `first` to `last` sees. A range that holds a query
  /// touches that query's band, so together they are one run.
  __device__ KeyRange seen_by_any(int sequence, int first, int last, int keys) const {
    KeyRange seen = band.seen_by_any(first, last, keys);
    const Array& ranges = prefix_ranges;
#pragma unroll 1
    for (int n = 0; n < prefix_count; ++n) {
      const std::int64_t begin = max(ranges.index(ranges.at(sequence, n, 0)), std::int64_t{0});
      const std::int64_t end = min(ranges.index(ranges.at(sequence, n, 1)), std::int64_t{keys});
      if (begin < end && begin <= last && first < end) {
        seen = {min(seen.begin, static_cast<int>(begin)), max(seen.end, static_cast<int>(end))};
      }
    }
    return seen;
  }
};

/// `indices`, made into lists that a kernel can follow without checking them. Each query token has
/// the keys that it sees: sorted, without repeats, and then -1s.
struct KeyLists {
  int* keys;  // Null without `indices`.
  int* counts;
  int length;

  /// Under garbage offsets two sequences can share a token, and one find the other's list there.
  __device__ static int within(int key, Span keys) { return key < keys.length ? key : -1; }

  __device__ int* of(std::int64_t flat_token) const { return keys + flat_token * length; }
};

/// Only garbage lengths can reach past its entries, and the nearest then stands in.
struct BlockMask {
  Array entries;
  Divisor rows;  // For each entry.
  Divisor keys;
  int last_row;
  int last_column;

  static BlockMask of(const Batch& batch) {
    const TensorView& mask = batch.block_mask;
    if (!mask || mask.elements() == 0) return {};
    const auto last = [&](int axis) {
      return static_cast<int>(std::min<std::int64_t>(mask.shape[axis], kMaxTokens)) - 1;
    };
    return {Array::of(mask), Divisor::of(static_cast<int>(batch.block_mask_size.rows)),
            Divisor::of(static_cast<int>(batch.block_mask_size.keys)), last(2), last(3)};
  }

  __device__ int row_of(int query) const { return min(rows.divide(query), last_row); }
  __device__ int column_of(int key) const { return min(keys.divide(max(key, 0)), last_column); }
};

/// What the masks make of one key tile, for all rows of an item. With no mark, they hide it.
enum Mark : std::uint8_t {
  kSeen = 1,
  kMasked = 2,   // `mask` changes some score.
  kBlocked = 4,  // `block_mask` hides some.
};

/// A byte of marks for each key tile, where tiles begin on multiples of their size. An axis along
/// which the masks do not change has one entry.
struct TileMarks {
  std::uint8_t* data;  // Null if they are not made.
  unsigned sequences;
  unsigned head_parts;
  unsigned row_tiles;
  unsigned columns;
  int otherwise;  // Of a tile about which nothing is known.

  __host__ __device__ unsigned count() const {
    return sequences * head_parts * row_tiles * columns;
  }

  __device__ unsigned first_of(unsigned sequence, unsigned head_part, unsigned row_tile) const {
    const unsigned part =
        min(sequence, sequences - 1) * head_parts + min(head_part, head_parts - 1);
    return (part * row_tiles + min(row_tile, row_tiles - 1)) * columns;
  }
};

}  // namespace regard::gpu
