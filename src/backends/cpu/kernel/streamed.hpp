// A few rows of each of several KV heads, as in decoding. Memory sets the pace, so keys and values
// are read where they lie, once, with channels across the lanes, while the next ones are fetched.
#pragma once

#include "backends/cpu/kernel/masks.hpp"
#include "backends/cpu/kernel/softmax.hpp"
#include "backends/cpu/kernel/tiles.hpp"

namespace regard::cpu::REGARD_ISA {

class Streamed {
 public:
  Streamed(const Walk& walk, const Scratch& scratch)
      : walk_(walk),
        task_(walk.task),
        scratch_(scratch),
        panel_(walk, 0, task_.rows),
        key_pitch_(pitch_of(walk.call.config.head_size)),
        sums_{scratch.running, pitch_of(walk.call.config.value_size)} {
    for (int i = 0; i < task_.kv_heads; ++i) {
      read_rows(walk.queries(task_.first_kv_head + i), 0, task_.rows,
                scratch.queries + i * task_.rows * key_pitch_, key_pitch_);
    }
  }

  /// Starts the sums afresh, and adds the keys of `slots`.
  void sum(Range slots) {
    for (int i = 0; i < task_.kv_heads * task_.rows; ++i) {
      std::fill_n(sums_[i].data, sums_.pitch, 0.0F);
      sums_[i].largest() = kNoScore;
    }
    Tile tiles[2];
    Tile* tile = &tiles[0];
    Tile* next = &tiles[1];
    const BlockRows blocks(walk_, walk_.rows, task_.rows, task_.first_kv_head, task_.kv_heads);
    const auto locate_from = [&](Tile& which, std::int64_t first) {
      which.locate(walk_, blocks.from_first_seen({first, slots.end}, kKeys), kKeys, kLanes);
    };
    for (locate_from(*tile, slots.begin); !tile->live.empty(); std::swap(tile, next)) {
      locate_from(*next, tile->live.end);
      const bool more = !next->live.empty() && next->count() >= tile->count();
      if (more) start_page_walks(*next);
      const int heads = task_.kv_heads;
      for (int i = 0; i < heads; ++i) {
        const int ahead = i + std::min(kHeadsAhead, heads);
        add_tile(*tile, task_.first_kv_head + i, more && ahead >= heads ? *next : *tile,
                 task_.first_kv_head + ahead % heads);
      }
    }
  }

  /// Calls `visit(kv_head, row, sums)` for each row of the task.
  template <class Visit>
  void for_each_row(Visit visit) const {
    for (int i = 0; i < task_.kv_heads * task_.rows; ++i) {
      visit(task_.first_kv_head + i / task_.rows, i % task_.rows, sums_[i]);
    }
  }

 private:
  static constexpr int kKeys = 32;
  static constexpr int kBlockRows = 4;
  static constexpr int kHeadsAhead = 3;  // Between the rows that are fetched and those in use.
  static_assert(kTileKeys % kKeys == 0);

  /// Scattered blocks miss the page tables' caches too. A few rows ask for them, well before use.
  void start_page_walks(const Tile& tile) const {
    constexpr int kEvery = 4;
    for (const Rows& rows : {tile.keys(task_.first_kv_head), tile.values(task_.first_kv_head)}) {
      for (int i = 0; i < rows.count; i += kEvery) prefetch(rows[i]);
      prefetch(rows[rows.count - 1]);
    }
  }

  /// Rows that can be read in whole vectors, and as many others to fetch meanwhile.
  struct Source {
    Rows rows;
    Rows ahead;
  };

  /// Rows with gaps or a ragged end go through a float32 copy.
  static Source source(Rows rows, const Rows& ahead, float* copy, const std::byte** starts) {
    if (rows.stride == 1 && rows.size % kLanes == 0) return {rows, ahead};
    const std::ptrdiff_t pitch = pitch_of(rows.size);
    read_rows(rows, 0, rows.count, copy, pitch);
    for (int i = 0; i < rows.count; ++i) starts[i] = reinterpret_cast<std::byte*>(copy + i * pitch);
    rows.starts = starts;
    rows.offset = 0;
    rows.size = round_up(rows.size, kLanes);
    rows.dtype = DType::float32;
    return {rows, ahead};
  }

  void add_tile(const Tile& tile, int kv_head, const Tile& ahead, int ahead_kv_head) const {
    const Bias bias = write_bias(walk_, kv_head, panel_, tile.slots, scratch_.bias);
    if (bias == Bias::all_hidden) return;
    const int count = tile.count();
    const int first_row = (kv_head - task_.first_kv_head) * task_.rows;
    const float scale = walk_.scale(kv_head);
    float* const scores = scratch_.scores;
    const std::byte* copied[kKeys];

    const Source keys =
        source(tile.keys(kv_head), ahead.keys(ahead_kv_head), scratch_.keys, copied);
    with_format(keys.rows.dtype, [&](auto format) {
      for_each_block<kBlockRows>(task_.rows, [&](auto rows, int row) {
        score_rows<decltype(format)::value, rows()>(
            keys, count, scratch_.queries + (first_row + row) * key_pitch_, scale,
            scores + row * kKeys);
      });
    });

    float rescale[kStreamedRows];
    for (int row = 0; row < task_.rows; ++row) {
      float* const own = scores + row * kKeys;
      if (walk_.call.config.has_softcap) {
        soften(own, count, static_cast<float>(walk_.call.batch.softcap));
      }
      if (bias == Bias::some) add_bias(own, scratch_.bias + row * kBiasPitch, count);
      rescale[row] = weigh_row(own, count, sums_[first_row + row]);
    }

    const Source values =
        source(tile.values(kv_head), ahead.values(ahead_kv_head), scratch_.values, copied);
    with_format(values.rows.dtype, [&](auto format) {
      for_each_block<kBlockRows>(task_.rows, [&](auto rows, int row) {
        constexpr int kWidth = std::min(8, kRegisters / 2 / rows());
        for_each_block<kWidth>(values.rows.size / kLanes, [&](auto width, int vector) {
          add_values<decltype(format)::value, decltype(rows)::value, width()>(
              values, count, vector * kLanes, scores + row * kKeys, rescale + row,
              bias == Bias::some, sums_[first_row + row]);
        });
      });
    });
  }

  /// Takes `kLanes` dot products at a time, so that their lanes can be summed together.
  template <DType kType, int kRows>
  [[gnu::noinline]] void score_rows(const Source& keys, int count, const float* queries,
                                    float scale, float* scores) const {
    constexpr int kBlockKeys = kLanes / kRows;
    constexpr std::ptrdiff_t kBytes = size_of(kType);
    const std::ptrdiff_t pitch = key_pitch_;
    for (int first = 0; first < count; first += kBlockKeys) {
      Floats dots[kLanes];
      REGARD_UNROLL
      for (Floats& dot : dots) dot = Floats{};
      for (int channel = 0; channel < keys.rows.size; channel += kLanes) {
        REGARD_UNROLL
        for (int key = 0; key < kBlockKeys; ++key) {
          prefetch(keys.ahead[first + key] + channel * kBytes);
          const Floats k = decode<kType>(keys.rows[first + key] + channel * kBytes);
          REGARD_UNROLL
          for (int row = 0; row < kRows; ++row) {
            Floats& dot = dots[row * kBlockKeys + key];
            dot = multiply_add(load(queries + row * pitch + channel), k, dot);
          }
        }
      }
      float block[kRows][kBlockKeys];
      store(block, sum_each(dots) * scale);
      REGARD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(scores + row * kKeys + first, block[row], sizeof block[row]);
      }
    }
  }

  /// sums = sums × rescale + weights × values, for `kWidth` vectors of channels. If `hides_keys`,
  /// keys of no weight are left out, since their values may be NaN.
  template <DType kType, int kRows, int kWidth>
  [[gnu::noinline]] static void add_values(const Source& values, int count, int channel,
                                           const float* weights, const float* rescale,
                                           bool hides_keys, Sums sums) {
    constexpr std::ptrdiff_t kVectorBytes = kLanes * size_of(kType);
    const std::ptrdiff_t offset = std::ptrdiff_t{channel} * size_of(kType);
    Floats block[kRows][kWidth];
    REGARD_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i) block[i / kWidth][i % kWidth] = Floats{};
    for (int key = 0; key < count; ++key) {
      Floats line[kWidth];
      REGARD_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        const std::ptrdiff_t byte = offset + w * kVectorBytes;
        if (w * kVectorBytes % kCacheLine == 0) prefetch(values.ahead[key] + byte);
        line[w] = decode<kType>(values.rows[key] + byte);
      }
      REGARD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float weight = weights[row * kKeys + key];
        if (hides_keys && weight == 0) continue;
        REGARD_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          block[row][w] = multiply_add(splat(weight), line[w], block[row][w]);
        }
      }
    }
    REGARD_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i) {
      const int row = i / kWidth;
      float* const sum = sums[row].data + channel + i % kWidth * kLanes;
      store(sum, multiply_add(load(sum), splat(rescale[row]), block[row][i % kWidth]));
    }
  }

  const Walk& walk_;
  const Task& task_;
  const Scratch& scratch_;
  Panel panel_;
  int key_pitch_;
  Sums sums_;
};

}  // namespace regard::cpu::REGARD_ISA
