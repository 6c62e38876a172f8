// Many rows of one KV head: each tile of keys is packed once, and meets every panel that sees it.
#pragma once

#include "backends/cpu/kernel/masks.hpp"
#include "backends/cpu/kernel/products.hpp"
#include "backends/cpu/kernel/softmax.hpp"
#include "backends/cpu/kernel/tiles.hpp"

namespace regard::cpu::REGARD_ISA {

template <class Products>
class Tiled {
 public:
  Tiled(const Walk& walk, const Scratch& scratch, int kv_head)
      : walk_(walk),
        scratch_(scratch),
        kv_head_(kv_head),
        scale_(walk.scale(kv_head_)),
        value_size_(walk.call.config.value_size),
        key_words_(divide_up(walk.call.config.head_size, kDepth)),
        key_pitch_(pitch_of(key_words_)),
        value_pitch_(pitch_of(value_size_)),
        panel_count_(divide_up(walk.task.rows, kPanelRows)) {
    for (int p = 0; p < panel_count_; ++p) {
      const int first = p * kPanelRows;
      panels_[p] = Panel(walk, first, std::min(kPanelRows, walk.task.rows - first));
      pack_queries(p);
    }
  }

  /// Starts the sums afresh, and adds the keys of `slots`.
  void sum(Range slots) {
    for (int p = 0; p < panel_count_; ++p) {
      std::fill_n(sums(p), value_pitch_ * lanes(p), 0.0F);
      std::fill_n(largest(p), lanes(p), kNoScore);
    }
    Tile tiles[2];
    Tile* tile = &tiles[0];
    Tile* next = &tiles[1];
    const BlockRows blocks(walk_, walk_.rows, walk_.task.rows, kv_head_);
    const auto locate_from = [&](Tile& which, std::int64_t first) {
      which.locate(walk_, blocks.from_first_seen({first, slots.end}, kTileKeys), kTileKeys, kDepth);
    };
    for (locate_from(*tile, slots.begin); !tile->live.empty(); std::swap(tile, next)) {
      locate_from(*next, tile->live.end);
      queue_prefetches(*tile, *next);
      add_tile(*tile);
      prefetcher_.finish();
      if (tile->live.end == slots.end) break;
    }
  }

  /// Calls `visit(kv_head, row, sums)` for each row of the task.
  template <class Visit>
  void for_each_row(Visit visit) const {
    const Sums rows{scratch_.staging, value_pitch_};
    for (int p = 0; p < panel_count_; ++p) {
      transpose(sums(p), lanes(p), value_size_, lanes(p), rows.data, rows.pitch);
      for (int i = 0; i < panels_[p].count; ++i) {
        rows[i].largest() = largest(p)[i];
        rows[i].weight() = weight(p)[i];
        visit(kv_head_, p * kPanelRows + i, rows[i]);
      }
    }
  }

 private:
  static constexpr int kDepth = Products::kDepth;
  static constexpr int kPanelRows = 2 * kLanes;

  // A panel's arrays are [line][lane], and one vector wide if its rows fit in one.
  int lanes(int p) const { return round_up(panels_[p].count, kLanes); }
  float* queries(int p) const { return scratch_.queries + p * kPanelRows * key_pitch_; }
  float* sums(int p) const { return scratch_.running + p * kPanelRows * value_pitch_; }
  float* largest(int p) const { return sums(p) + (value_pitch_ - 2) * lanes(p); }
  float* weight(int p) const { return largest(p) + lanes(p); }

  void pack_queries(int p) const {
    const Panel& panel = panels_[p];
    float* const rows = scratch_.staging;
    Products::pack_rows(walk_.queries(kv_head_), p * kPanelRows, panel.count, rows, key_pitch_);
    std::fill(rows + panel.count * key_pitch_, rows + lanes(p) * key_pitch_, 0.0F);
    transpose(rows, key_pitch_, lanes(p), key_words_, queries(p), lanes(p));
  }

  /// While `tile` is multiplied, fetches what follows it: `next` or, at the end of the walk, the
  /// output's rows and the next head's beginning, which it locates in `next`.
  void queue_prefetches(const Tile& tile, Tile& next) {
    int kv_head = kv_head_;
    if (tile.live.end == walk_.slots.end) {
      prefetcher_.add(walk_.outputs(kv_head));
      if (++kv_head < walk_.task.first_kv_head + walk_.task.kv_heads) {
        prefetcher_.add(walk_.queries(kv_head));
        next.locate(walk_, walk_.slots, kTileKeys, kDepth);
      }
    }
    if (!next.live.empty()) {
      prefetcher_.add(next.keys(kv_head));
      prefetcher_.add(next.values(kv_head));
    }
    int blocks = 0;
    for (int p = 0; p < panel_count_; ++p) {
      const Range seen = panels_[p].seen_by_any.within(tile.live);
      if (!seen.empty()) blocks += (static_cast<int>(seen.size()) + value_size_) / kBlockLines;
    }
    prefetcher_.spread_over(blocks);
  }

  void add_tile(const Tile& tile) {
    bool packed = false;
    for (int p = 0; p < panel_count_; ++p) {
      const Range seen = panels_[p].seen_by_any.within(tile.live);
      if (seen.empty()) continue;
      const Range slots{seen.begin - seen.begin % kDepth, round_up<std::int64_t>(seen.end, kDepth)};
      const Bias bias = write_bias(walk_, kv_head_, panels_[p], slots, scratch_.bias);
      if (bias == Bias::all_hidden) continue;
      if (!std::exchange(packed, true)) {
        Products::pack_rows(tile.keys(kv_head_), 0, tile.count(), scratch_.keys, key_pitch_);
        products_.pack_values(tile.values(kv_head_), scratch_.values, value_pitch_);
      }
      const auto first = static_cast<int>(slots.begin - tile.slots.begin);
      const auto count = static_cast<int>(slots.size());
      if (lanes(p) == kLanes) {
        add_keys<1>(p, first, count, bias == Bias::some);
      } else {
        add_keys<2>(p, first, count, bias == Bias::some);
      }
    }
  }

  /// Adds `count` keys of the packed tile, from `first` on, to one panel's sums.
  template <int kWidth>
  void add_keys(int p, int first, int count, bool biased) {
    constexpr int kRows = kWidth * kLanes;
    float* const scores = scratch_.scores;
    const PanelKeys keys{scratch_.keys + first * key_pitch_, key_pitch_, count, queries(p),
                         key_words_};
    products_.template score<kWidth>(keys, scale_, scores, prefetcher_);
    if (walk_.call.config.has_softcap) {
      soften(scores, count * kRows, static_cast<float>(walk_.call.batch.softcap));
    }
    if (biased) {
      float* const bias = scratch_.bias;
      alignas(kCacheLine) float turned[kTileKeys * kRows];
      std::fill(bias + panels_[p].count * kBiasPitch, bias + kRows * kBiasPitch, 0.0F);
      transpose(bias, kBiasPitch, kRows, count, turned, kRows);
      add_bias(scores, turned, count * kRows);
    }
    Floats rescale[kWidth];
    weigh_columns(scores, count, largest(p), weight(p), rescale);
    Products::pack_weights(scores, count, kRows);
    const PanelValues values{scratch_.values, value_pitch_, first, count, value_size_, biased};
    products_.template add_values<kWidth>(values, scores, rescale, sums(p), prefetcher_);
  }

  const Walk& walk_;
  const Scratch& scratch_;
  int kv_head_;
  float scale_;
  int value_size_;
  int key_words_;
  int key_pitch_;
  int value_pitch_;
  int panel_count_;
  Panel panels_[kMostTaskRows / kPanelRows];
  Prefetcher prefetcher_;
  Products products_;
};

}  // namespace regard::cpu::REGARD_ISA
