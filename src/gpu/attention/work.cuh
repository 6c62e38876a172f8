// The item that a block works on: one tile of a sequence's rows, with one run of its keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/problem.cuh"

namespace regard::gpu {

struct Row {
  int query;  // Within its sequence.
  int head;
};

/// With `indices`, a tile holds one query, and what counts as keys here are places in its list.
struct Work {
  int key_tiles;  // At least 1, though all its keys be hidden; 0 ends the kernel.
  int rows;       // That are real, over both blocks of a pair; at least 1.
  int first_key;  // Of the first key tile.
  int first_row;  // Within the sequence.
  Span queries;   // The sequence's.
  Span keys;
  int sequence;
  int head;  // The first.
  int kv_head;
  int first_channel;  // Of the values.
  KeyRange run;       // No other key is read.
  Cut cut;
  int split;
  unsigned first_mark;  // Of its rows, among the `TileMarks`.

  /// Rows past the last real one stand for that one.
  template <Tile kTile>
  __device__ Row row(const Problem& problem, int index) const {
    const int place = first_row + min(index, rows - 1);
    if constexpr (!kTile.packed) return {place, head};
    const int query = problem.rows_per_token.divide(place);
    return {query, head + place - query * problem.rows_per_token.value};
  }

  /// Its rows come from several sequences, and `queries` counts among the `Sharer`s.
  template <Tile kTile>
  __device__ bool shared() const {
    return kTile.scheduled && cut.shared();
  }

  /// Each row sees every key of the run, whatever its position.
  template <Tile kTile>
  __device__ bool sees_whole_run(const Problem& problem) const {
    return problem.lists_keys<kTile>() || shared<kTile>();
  }

  /// Where a row lies in `q` or `out`; null if it is not real.
  template <Tile kTile>
  __device__ std::byte* address(const Problem& problem, const Array& array, int index) const {
    const Row place = row<kTile>(problem, index);
    unsigned owner = sequence;
    unsigned token = queries.start + place.query;
    if (shared<kTile>()) {
      const Sharer sharer = problem.partials.sharers[token];
      owner = min(static_cast<unsigned>(sharer.sequence), problem.batch.size - 1U);
      token = min(static_cast<unsigned>(sharer.token), problem.batch.queries.tokens - 1U);
    }
    return index < rows ? array.at(static_cast<int>(owner), static_cast<int>(token), place.head)
                        : nullptr;
  }

  /// Among the partial results. Only a schedule that is garbage can put it past their end.
  template <Tile kTile>
  __device__ std::uint32_t partial_row(const Problem& problem, Row row) const {
    const std::int64_t first =
        shared<kTile>()
            ? problem.partials.sharers[queries.start + row.query].cut.row(0, row.head, 0)
            : cut.row(row.query, row.head, problem.heads);
    return static_cast<std::uint32_t>(first + split);
  }

  template <Tile kTile>
  __device__ int position(const Problem& problem, int index) const {
    return keys.length - queries.length + row<kTile>(problem, index).query;
  }

  /// Where token 0 of block 0 has the keys or values of the tile's KV head `nth`.
  __device__ const std::byte* base(const Problem& problem, const Array& array, int nth = 0) const {
    return problem.pages.base(array, sequence, keys.start, kv_head + nth);
  }

  template <Tile kTile>
  __device__ std::int64_t listed_token(const Problem& problem) const {
    return problem.batch.queries.flat_token(sequence, queries.start + row<kTile>(problem, 0).query);
  }

  /// Null without `indices`.
  template <Tile kTile>
  __device__ const int* key_list(const Problem& problem) const {
    return problem.lists_keys<kTile>() ? problem.lists.of(listed_token<kTile>(problem)) : nullptr;
  }

  /// The key at a place, given the `key_list`; -1 outside the run. Only a marked tile begins before
  /// its run and is read key by key.
  template <Tile kTile>
  __device__ int key_at(const int* list, int place) const {
    if (place >= run.end || (kTile.support.masks() && place < run.begin)) return -1;
    return list == nullptr ? place : list[place];
  }
};

}  // namespace regard::gpu
