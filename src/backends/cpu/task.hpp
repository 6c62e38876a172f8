// The terms that the schedule and the kernels share.
//
// A *row* is one query under one head. The rows of a sequence that share a KV head are numbered
// query by query, so that grouped heads lie side by side and share each load of a key.
// A *slot* is a place in the list of keys that rows walk: the key's position or, with `indices`,
// its rank among the keys that one query names.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/integers.hpp"
#include "core/parallel.hpp"
#include "regard/request.hpp"

namespace regard::cpu {

/// Floats in the widest vector, which is also a cache line.
inline constexpr int kWidestVector = 16;
inline constexpr int kCacheLine = 64;

/// Slots in a tile. Tiles start at multiples of this, however the work is divided.
inline constexpr int kTileKeys = 64;

/// Rows in the widest panel, the rows that one matrix product takes. Tasks start at multiples.
inline constexpr int kWidestPanel = 2 * kWidestVector;

/// Beyond this, packing each tile of keys is already a negligible share of a task.
inline constexpr int kMostTaskRows = 512;

/// Up to this many rows leave too many lanes idle in a panel, so their keys are streamed instead.
inline constexpr int kStreamedRows = 8;

/// Floats from one row to the next in scratch memory. The spare line takes a last vector's overrun
/// and keeps rows out of each other's cache sets.
constexpr int pitch_of(int size) { return round_up(size, kWidestVector) + kWidestVector; }

/// Half-open.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool empty() const { return end <= begin; }
  std::int64_t size() const { return end - begin; }
  bool covers(Range other) const { return begin <= other.begin && other.end <= end; }

  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  /// The least range that holds both.
  Range joined(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

/// Rows' softmax sums over some of their keys. A row is its weighted sum of values, not yet
/// normalised; its largest score and its sum of weights lie in the spare line.
struct Sums {
  float* data = nullptr;
  int pitch = 0;

  Sums operator[](std::int64_t row) const { return {data + row * pitch, pitch}; }
  int padded_size() const { return pitch - kWidestVector; }
  float& largest() const { return data[padded_size()]; }
  float& weight() const { return data[padded_size() + 1]; }
};

struct Call {
  const Config& config;
  const Batch& batch;
  const Tensors& tensors;
  FirstFailure& failure;

  int group() const { return config.num_heads / config.num_kv_heads; }
};

struct Sequence {
  std::int64_t index = 0;
  Span queries{};
  Span keys{};
  std::span<const Range> prefixes{};  // Its `prefix_ranges`: both of their ends rise.
  std::int64_t rows = 0;              // For each KV head.
  bool streamed = false;
  int parts = 1;    // Into which its slots are split.
  Sums partials{};  // [KV head][row][part], if it is split.

  Sums partials_of(int kv_head, std::int64_t row) const {
    return partials[(kv_head * rows + row) * parts];
  }
};

/// What one thread takes at a time.
struct Task {
  const Sequence* sequence = nullptr;
  int first_kv_head = 0;
  int kv_heads = 1;
  std::int64_t first_row = 0;
  int rows = 0;  // For each KV head. With `indices`, they belong to one query.
  int part = 0;
  Range slots{};
};

struct Row {
  std::int64_t query = 0;  // Within its sequence.
  int member = 0;          // Of its group of heads.
  Range visible{};         // The slots that `causal`, `window` and `prefix_ranges` leave it.
};

}  // namespace regard::cpu
