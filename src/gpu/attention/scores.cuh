// All that happens to scores between their product and the softmax, in the contract's order.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "gpu/attention/mask_rows.cuh"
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
  __device__ bool leaves(KeyTile tile) const {
    return all_see(tile.first_key) && !changed_ && tile.marks == kSeen;
  }

  /// To the fragment that begins at the item's row `first_row`, for which `mask` has been fetched.
  /// Hidden scores become -inf.
  template <class Mask>
  __device__ void apply(Scores& scores, int first_row, KeyTile tile, Mask&& mask) const {
    if (leaves(tile)) return;
    const ScoreOptions& options = problem_.scores;
    const int first_key = tile.first_key;
    // The first step that changes the scores scales them too.
    float factor = options.scaling_of<kTile.support>(work_.kv_head).first;
    bool scaled = !changed_;
    const auto owed = [&] {
      const float own = scaled ? 1 : factor;
      scaled = true;
      return own;
    };
    if (has(Feature::softcap) && options.softcap != 0) cap(scores, owed());
    if (rising()) add_alibi(scores, owed(), first_row, first_key);
    if constexpr (has(Feature::mask)) {
      if (tile.has(kMasked)) mask.apply(scores, owed(), problem_, work_, first_row, first_key);
    }
    if (!scaled) scores.map([factor](float score) { return score * factor; });
    if (tile.has(kBlocked)) hide_blocks(scores, first_row, first_key);
    if ((changed_ || tile.marks != kSeen) && all_see(first_key)) return;
    hide_unseen(scores, first_row, first_key);
  }

 private:
  static constexpr bool has(Feature feature) { return kTile.support.has(feature); }

  /// A run can end inside a key tile, where a shared one begins, and the masks can leave it empty.
  __device__ int within_run(int end) const {
    return kTile.scheduled || kTile.support.masks() ? min(end, work_.run.end) : end;
  }

  __device__ bool all_see(int first_key) const {
    return first_key >= clear_.begin && first_key + kTile.keys <= clear_.end;
  }

  __device__ Row row(int first_row, int half) const {
    return work_.row<kTile>(problem_, first_row + lane_row(half, lane_index_here()));
  }

  /// Near 0, tanh's closed form cancels and a large cap would magnify the loss. There a polynomial
  /// stands for tanh(x) / x, within 1e-8.
  __device__ void cap(Scores& scores, float factor) const {
    // Scores are first put in quarters of the cap, where one bit says whether x is under a half.
    constexpr float kParts = 4;
    constexpr float kLargestQuickCap = 64;
    constexpr std::uint32_t kTwoOrMore = 1U << 30U;
    const float cap = problem_.scores.softcap;
    const float inverse = kParts * problem_.scores.inverse_softcap;
    float both = factor * inverse;
    const bool normal = fabsf(both) >= FLT_MIN && fabsf(both) <= FLT_MAX;
    if (!normal) {
      scores.map([factor](float score) { return score * factor; });
      both = fminf(inverse, FLT_MAX);
    }
    if (kTile.quick_tanh && cap <= kLargestQuickCap) {
      both /= kParts;
      return scores.map([=](float score) { return cap * tanh_approx(score * both); });
    }
    std::uint32_t bits = 0;
    scores.for_each([&](float& score, int, int) { bits |= __float_as_uint(score *= both); });
    constexpr float kY = 1 / (kParts * kParts);
    const float first = cap / kParts;
    const float terms[] = {first * (-0.333331484F * kY), first * (0.133259867F * kY * kY),
                           first * (-0.0530528984F * kY * kY * kY),
                           first * (0.0172568653F * kY * kY * kY * kY)};
    const auto series = [&](float x) {
      const float y = x * x;
      return x * (first + y * (terms[0] + y * (terms[1] + y * (terms[2] + y * terms[3]))));
    };
    if (!kTile.quick_tanh && __all_sync(kWholeWarp, (bits & kTwoOrMore) == 0))
      return scores.map(series);
    scores.map([&](float x) {
      const float near = series(x);
      const float far = cap * (1 - __fdividef(2, exp2_approx(2 * kLog2E / kParts * x) + 1));
      return fabsf(x) < 2 ? near : far;
    });
  }

  __device__ void add_alibi(Scores& scores, float factor, int first_row, int first_key) const {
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
    const auto add = [&](int half, int column, float distance) {
      float& score = scores.at(half, column);
      score = fmaf(-slopes[half], fabsf(distance), score * factor);
    };
    const int lane = lane_index_here();
    if (!problem_.lists_keys<kTile>()) {
      const auto ahead = static_cast<float>(position - first_key - lane_column(lane));
      // Most tiles lie behind all the rows, where the bias is a line. Near the diagonal a steep one
      // would cancel.
      if (warp_uniform(position) - first_key >= 2 * kTile.keys) {
        const float bases[] = {-slopes[0] * (ahead + below[0]), -slopes[1] * (ahead + below[1])};
        return scores.for_each([&](float& score, int half, int column) {
          score = fmaf(score, factor, fmaf(slopes[half], static_cast<float>(column), bases[half]));
        });
      }
      return scores.for_each([&](float, int half, int column) {
        add(half, column, ahead + below[half] - static_cast<float>(column));
      });
    }
    // Each lane looks up one key in 32.
    const int* list = work_.key_list<kTile>(problem_);
#pragma unroll
    for (int first = 0; first < kTile.keys; first += kWarpSize) {
      const auto own =
          static_cast<float>(position - work_.key_at<kTile>(list, first_key + first + lane));
#pragma unroll
      for (int n = 0; n < kWarpSize / 4; ++n) {
        const int column = n / 2 * 8 + n % 2;
        if (first + column >= kTile.keys) continue;
        const float ahead = from_lane(own, lane_column(lane) + column);
        for_each_half([&](int half) { add(half, first + column, ahead + below[half]); });
      }
    }
  }

  /// A warp's rows often lie in visible blocks where others of its item do not, which a few loads
  /// can tell.
  __device__ void hide_blocks(Scores& scores, int first_row, int first_key) const {
    constexpr int kSpan = kTile.keys < 64 ? kTile.keys : 64;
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
#pragma unroll
    for (int first = 0; first < kTile.keys; first += kSpan) {
      const int lane_key = first_key + first + lane_column(lane_index_here());
      std::uint32_t bits = 0;
#pragma unroll 1
      for (int n = 0; n < kSpan / 4; ++n) {
        const int column =
            blocks.column_of(work_.key_at<kTile>(list, lane_key + n / 2 * 8 + n % 2));
        bits |= (hidden(0, column) + 2U * hidden(1, column)) << 2 * n;
      }
      scores.for_each([&](float& score, int half, int column) {
        const int bit = column % kSpan / 8 * 4 + column % 2 * 2 + half;
        if (column / kSpan * kSpan == first && (bits >> bit & 1U) != 0) score = -INFINITY;
      });
    }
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
