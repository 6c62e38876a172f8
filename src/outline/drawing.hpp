// One entry of an outline's arrays, on the host or a GPU. Nothing has checked the indices.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/anywhere.hpp"
#include "outline/outline.hpp"

namespace regard::outline {

struct Drawing {
  Source source;
  Outline outline;

  REGARD_ANYWHERE std::int64_t units() const { return outline.key_lengths.shape[0]; }
  REGARD_ANYWHERE std::int64_t rows() const { return outline.blind.shape[0]; }
  REGARD_ANYWHERE std::int64_t width() const { return outline.block_table.shape[1]; }

  REGARD_ANYWHERE std::int64_t entries() const {
    return std::max(std::max(units() + 1, rows()), units() * width());
  }

  REGARD_ANYWHERE void draw(std::int64_t entry) const {
    if (entry < rows()) static_cast<bool*>(outline.blind.data)[entry] = is_blind(entry);
    if (entry <= units()) {
      const Span keys = entry < units() ? keys_of(entry) : Span{};
      store(outline.query_starts, entry, first_row(entry));
      store(outline.key_starts, entry, keys.start);
      if (entry < units()) store(outline.key_lengths, entry, keys.length);
    }
    if (entry < units() * width())
      store(outline.block_table, entry, block(entry / width(), entry % width()));
  }

 private:
  REGARD_ANYWHERE static void store(const TensorView& array, std::int64_t at, std::int64_t value) {
    static_cast<std::int32_t*>(array.data)[at] = static_cast<std::int32_t>(value);
  }

  REGARD_ANYWHERE static std::int64_t read(const TensorView& array, std::int64_t most,
                                           std::int64_t absent, std::int64_t i,
                                           std::int64_t j = 0) {
    if (array.rank < 0) return absent;
    const std::int64_t at = i * array.strides[0] + j * array.strides[1];
    const std::int64_t value = array.dtype == DType::int64
                                   ? static_cast<const std::int64_t*>(array.data)[at]
                                   : static_cast<const std::int32_t*>(array.data)[at];
    return value < 0 ? 0 : std::min(value, most);
  }

  /// `pitch` apart if dense.
  REGARD_ANYWHERE static Span span(const Sequences& side, std::int64_t sequence,
                                   std::int64_t pitch) {
    if (side.offsets.rank >= 0) {
      const std::int64_t start = read(side.offsets, side.tokens, 0, sequence);
      const std::int64_t end = read(side.offsets, side.tokens, 0, sequence + 1);
      return {start, std::max(start, end) - start};
    }
    const std::int64_t start = read(side.starts, side.tokens, 0, sequence);
    const std::int64_t room = side.tokens - start;
    return {sequence * pitch + start, read(side.lengths, room, room, sequence)};
  }

  REGARD_ANYWHERE Span queries_in(std::int64_t sequence) const {
    return span(source.queries, sequence, source.queries.tokens);
  }

  /// The last one that starts at or before it.
  REGARD_ANYWHERE std::int64_t sequence_at(std::int64_t row) const {
    const Sequences& side = source.queries;
    if (side.offsets.rank < 0) return row / side.tokens;
    std::int64_t low = 0;
    for (std::int64_t high = source.batch; high - low > 1;) {
      const std::int64_t middle = (low + high) / 2;
      (read(side.offsets, side.tokens, 0, middle) <= row ? low : high) = middle;
    }
    return low;
  }

  REGARD_ANYWHERE bool is_blind(std::int64_t row) const {
    const std::int64_t sequence = sequence_at(row);
    const Span queries = queries_in(sequence);
    const std::int64_t keys = span(source.keys, sequence, 0).length;
    const std::int64_t later = queries.start + queries.length - 1 - row;
    const std::int64_t right = source.window.right;
    return row < queries.start || later < 0 || keys == 0 || (right >= 0 && later >= keys + right);
  }

  /// Negative for a unit that is given no keys.
  REGARD_ANYWHERE std::int64_t sequence_of(std::int64_t unit) const {
    if (source.unit == Unit::row) return is_blind(unit) ? -1 : sequence_at(unit);
    if (source.unit == Unit::sequence_or_gap) return unit % 2 == 0 ? unit / 2 : -1;
    return unit;
  }

  /// Each offset is held between those that a bisection passes on its way there, so none is less
  /// than the one before it.
  REGARD_ANYWHERE std::int64_t rising_offset(std::int64_t index) const {
    std::int64_t least = 0;
    std::int64_t most = source.queries.tokens;
    for (std::int64_t low = 0, high = source.batch;;) {
      const std::int64_t middle = (low + high) / 2;
      const std::int64_t offset = std::max(read(source.queries.offsets, most, 0, middle), least);
      if (middle == index) return offset;
      if (middle < index) {
        low = middle + 1;
        least = offset;
      } else {
        high = middle - 1;
        most = offset;
      }
    }
  }

  REGARD_ANYWHERE std::int64_t first_row(std::int64_t unit) const {
    if (source.unit == Unit::row) return unit;
    if (source.queries.offsets.rank >= 0) return rising_offset(unit);
    const bool gaps = source.unit == Unit::sequence_or_gap;
    const bool follows = gaps ? unit % 2 == 1 : unit == source.batch;
    const Span queries = queries_in(gaps ? unit / 2 : std::min(unit, source.batch - 1));
    return queries.start + (follows ? queries.length : 0);
  }

  REGARD_ANYWHERE Span keys_of(std::int64_t unit) const {
    const std::int64_t sequence = sequence_of(unit);
    if (sequence < 0) return {};
    const Span keys = span(source.keys, sequence, source.pitch);
    const std::int64_t behind = keys.length - queries_in(sequence).length - source.window.left;
    const std::int64_t unseen =
        source.window.left < 0 || behind < 0 ? 0 : behind - behind % source.block_size;
    return {keys.start + unseen, keys.length - unseen};
  }

  /// Entries past a sequence's end repeat its last, so a kernel that reads on meets no other's.
  REGARD_ANYWHERE std::int64_t block(std::int64_t unit, std::int64_t column) const {
    const Span keys = keys_of(unit);
    if (keys.length == 0) return 0;
    const std::int64_t key = keys.start + std::min(column * source.block_size, keys.length - 1);
    return read(source.block_table, source.blocks - 1, 0, sequence_of(unit),
                key / source.block_size);
  }
};

/// In a build with CUDA.
void launch_draw(const Drawing& drawing, Stream stream);
void launch_clear(const TensorView& out, const TensorView& blind, Stream stream);

}  // namespace regard::outline
