// All that happens to scores between their product and the softmax, in the contract's order.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "gpu/attention/work.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::gpu {

/// For `kRows` rows of one item, which one warp owns. It applies what `kTile` declares.
template <Tile kTile, int kRows = kFragmentRows>
class ScoreRules {
 public:
  using Scores = Fragment<kTile.keys>;

  __device__ ScoreRules(const Problem& problem, const Work& work, int first_row)
      : problem_(problem), work_(work) {
    const Scaling scaling = problem.scores.scaling_of<kTile.support>(work.kv_head);
    scale_log2_ = scaling.last_log2;
    changed_ = scaling.changes;
    if constexpr (has(Feature::kv_scale)) changed_ = __any_sync(kWholeWarp, changed_);
    const KeyRange clear =
        work.sees_whole_run<kTile>(problem)
            ? work.run
            : problem.visibility.band.seen_by_all(
                  work.position<kTile>(problem, first_row),
                  work.position<kTile>(problem, first_row + kRows - 1), work.keys.length);
    clear_ = {warp_uniform(clear.begin), warp_uniform(within_run(clear.end))};
  }

  /// What is left for the softmax to apply.
  __device__ float scale_log2() const { return scale_log2_; }

  /// Under ALiBi nearly every tile has a larger maximum than the one before.
  __device__ bool rising() const { return has(Feature::alibi) && problem_.scores.alibi_slopes; }

  /// Whether `apply` would do nothing to this key tile.
  __device__ bool leaves(int first_key) const {
    return all_see(first_key) && !changed_ && !in_blocks();
  }

  /// To the fragment that begins at the item's row `first_row`. Hidden scores become -inf.
  __device__ void apply(Scores& scores, int first_row, int first_key) const {
    if (leaves(first_key)) return;
    if (changed_) {
      const ScoreOptions& options = problem_.scores;
      const float factor = options.scaling_of<kTile.support>(work_.kv_head).first;
      scores.map([factor](float score) { return score * factor; });
      if (has(Feature::softcap) && options.softcap != 0) cap(scores);
      if (rising()) add_alibi(scores, first_row, first_key);
      if (has(Feature::mask) && options.mask) apply_mask(scores, first_row, first_key);
    }
    if (in_blocks()) hide_blocks(scores, first_row, first_key);
    if ((changed_ || in_blocks()) && all_see(first_key)) return;
    hide_unseen(scores, first_row, first_key);
  }

 private:
  static constexpr bool has(Feature feature) { return kTile.support.has(feature); }

  __device__ bool in_blocks() const {
    return has(Feature::block_mask) && problem_.block_mask.entries;
  }

  /// A run can end inside a key tile, where a shared one begins.
  __device__ int within_run(int end) const {
    return kTile.scheduled ? min(end, work_.run.end) : end;
  }

  __device__ bool all_see(int first_key) const {
    return first_key >= clear_.begin && first_key + kTile.keys <= clear_.end;
  }

  __device__ Row row(int first_row, int half) const {
    return work_.row<kTile>(problem_, first_row + lane_row(half, lane_index_here()));
  }

  /// Near 0, tanh's closed form cancels and a large cap would magnify the loss. There a series for
  /// tanh(x) / x is exact in float32, even if x underflows.
  __device__ void cap(Scores& scores) const {
    constexpr float kNearZero = 0.25F;
    const float cap = problem_.scores.softcap;
    const float inverse = problem_.scores.inverse_softcap;
    const auto series = [inverse](float score) {
      const float x = score * inverse;
      const float y = x * x;
      return score * (1 + y * (-1.F / 3 + y * (2.F / 15 + y * (-17.F / 315 + y * (62.F / 2835)))));
    };
    float largest = 0;
    scores.for_each([&](float score, int, int) { largest = fmaxf(largest, fabsf(score)); });
    if (__all_sync(kWholeWarp, largest * inverse < kNearZero)) return scores.map(series);
    scores.map([&](float score) {
      const float x = score * inverse;
      const float near = series(score);
      const float far = cap * (1 - __fdividef(2, exp2_approx(2 * kLog2E * x) + 1));
      return fabsf(x) < kNearZero ? near : far;
    });
  }

  /// Calls `visit(score, half, describe(key))`. Each lane describes one key in 32, since with
  /// `indices` finding it takes a load.
  template <class Describe, class Visit>
  __device__ void for_each_key(Scores& scores, int first_key, Describe describe,
                               Visit visit) const {
    const int* list = work_.key_list<kTile>(problem_);
    const int lane = lane_index_here();
#pragma unroll
    for (int first = 0; first < kTile.keys; first += kWarpSize) {
      const auto own = describe(work_.key_at(list, first_key + first + lane));
#pragma unroll
      for (int n = 0; n < kWarpSize / 4; ++n) {
        const int column = n / 2 * 8 + n % 2;
        if (first + column >= kTile.keys) continue;
        const auto key = from_lane(own, lane_column(lane) + column);
        for_each_half([&](int half) { visit(scores.at(half, first + column), half, key); });
      }
    }
  }

  __device__ void add_alibi(Scores& scores, int first_row, int first_key) const {
    const Array& all = problem_.scores.alibi_slopes;
    const int top = work_.row<kTile>(problem_, first_row).query;
    const int position = work_.position<kTile>(problem_, first_row);
    float slopes[2];
    float below[2];
    for_each_half([&](int half) {
      const auto [query, head] = row(first_row, half);
      slopes[half] = all.real(all.at(work_.sequence, head));
      below[half] = query - top;
    });
    for_each_key(
        scores, first_key, [position](int key) { return static_cast<float>(position - key); },
        [&](float& score, int half, float distance) {
          score -= slopes[half] * fabsf(distance + below[half]);
        });
  }

  /// Each dtype has its own loop, with no branch in it, so that the loads overlap. Only garbage
  /// lengths can take a visible key outside the mask, and the nearest entry then stands for it.
  __device__ void apply_mask(Scores& scores, int first_row, int first_key) const {
    const ScoreOptions& options = problem_.scores;
    const Array& mask = options.mask;
    const std::byte* entries[2];
    for_each_half([&](int half) {
      const auto [query, head] = row(first_row, half);
      entries[half] = mask.at(work_.sequence, head, min(query, options.mask_queries - 1));
    });
    const auto offset_of = [&](int key) {
      return min(max(key, 0), options.mask_keys - 1) * mask.strides[3];
    };
    const auto add = [&]<class Entry>() {
      for_each_key(scores, first_key, offset_of, [&](float& score, int half, std::int64_t offset) {
        const Entry entry = *reinterpret_cast<const Entry*>(entries[half] + offset);
        float term = to_float(entry);
        if constexpr (std::is_integral_v<Entry>) term = entry == 0 ? -INFINITY : 0;
        score = term == -INFINITY ? term : score + term;
      });
    };
    if (mask.dtype == DType::boolean) return add.template operator()<std::uint8_t>();
    mask.with_type([&]<class Entry>() {
      if constexpr (sizeof(Entry) > 1) add.template operator()<Entry>();
    });
  }

  /// Most tiles that are visited lie wholly in visible blocks, which a few loads can tell.
  __device__ void hide_blocks(Scores& scores, int first_row, int first_key) const {
    static_assert(!has(Feature::block_mask) || kTile.keys <= 64);
    const BlockMask& blocks = problem_.block_mask;
    const std::byte* entries[2];
    for_each_half([&](int half) {
      const auto [query, head] = row(first_row, half);
      entries[half] = blocks.entries.at(work_.sequence, head, blocks.row_of(query));
    });
    const auto hidden = [&](int half, int column) {
      return entries[half][column * blocks.entries.strides[3]] == std::byte{0};
    };
    bool some = problem_.lists_keys<kTile>();
    const int last = blocks.column_of(first_key + kTile.keys - 1);
#pragma unroll 1
    for (int column = blocks.column_of(first_key); column <= last; ++column)
      some |= hidden(0, column) || hidden(1, column);
    if (!__any_sync(kWholeWarp, some)) return;
    // A rolled loop gathers a bit for each of the lane's scores, as there are no registers for
    // more.
    const int* list = work_.key_list<kTile>(problem_);
    const int lane_key = first_key + lane_column(lane_index_here());
    std::uint32_t bits = 0;
#pragma unroll 1
    for (int n = 0; n < kTile.keys / 4; ++n) {
      const int column = blocks.column_of(work_.key_at(list, lane_key + n / 2 * 8 + n % 2));
      bits |= (hidden(0, column) + 2U * hidden(1, column)) << 2 * n;
    }
    scores.for_each([bits](float& score, int half, int column) {
      if ((bits >> (column / 8 * 4 + column % 2 * 2 + half) % 32 & 1U) != 0) score = -INFINITY;
    });
  }

  __device__ void hide_unseen(Scores& scores, int first_row, int first_key) const {
    const int lane = lane_index_here();
    const int lane_key = first_key + lane_column(lane);
    KeyRange seen[2];
    for_each_half([&](int half) {
      const int position = work_.position<kTile>(problem_, first_row + lane_row(half, lane));
      const KeyRange keys =
          work_.sees_whole_run<kTile>(problem_)
              ? clear_
              : problem_.seen_by_any<kTile>(work_.sequence, position, position, work_.keys.length);
      seen[half] = {keys.begin - lane_key, max(within_run(keys.end), 0) - lane_key};
    });
    // Most edge tiles have one edge, and each comparison costs as much as scaling the score.
    if (first_key < clear_.begin) {
      scores.for_each([&](float& score, int half, int column) {
        if (column < seen[half].begin) score = -INFINITY;
      });
    }
    if (first_key + kTile.keys > clear_.end) {
      scores.for_each([&](float& score, int half, int column) {
        if (column >= seen[half].end) score = -INFINITY;
      });
    }
  }

  const Problem& problem_;
  const Work& work_;
  float scale_log2_;
  bool changed_;    // Every score is.
  KeyRange clear_;  // Seen by all the rows.
};

}  // namespace regard::gpu
