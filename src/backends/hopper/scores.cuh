// What happens to a warp's scores between their product and the softmax, for one query tile.
#pragma once

#include <cfloat>

#include "backends/hopper/params.cuh"
#include "gpu/attention/logits.cuh"
#include "gpu/attention/scale.hpp"

namespace regard::hopper {

/// For a plain tile: the band alone.
class BandScores {
 public:
  __device__ BandScores(const Params& params, const Work& work, int first_row)
      : params_(params),
        position_(gpu::warp_uniform(work.position) + first_row),
        keys_(gpu::warp_uniform(work.keys)),
        clear_(params.visibility.band.seen_by_all(position_, position_ + kRowsPerWarp - 1, keys_)) {
  }

  template <int kCount>
  __device__ void adjust(float (&scores)[kCount], int first_key) const {
    if (first_key >= clear_.begin && first_key + 2 * kCount <= clear_.end && !params_.prescaled)
      return;
    if (params_.prescaled) {
#pragma unroll
      for (float& score : scores) score *= params_.scale;
    }
    const gpu::BandMask& band = params_.visibility.band;
    const int position = position_ + lane_index() / 4;
    gpu::hide_unseen(scores, {band.seen_by(position, keys_), band.seen_by(position + 8, keys_)},
                     clear_, first_key);
  }

 private:
  const Params& params_;
  int position_;
  int keys_;
  KeyRange clear_;
};

/// For a packed tile: every option, in the contract's order.
class OptionScores {
 public:
  __device__ OptionScores(const Params& params, const PackedWork& work, int first_row)
      : params_(params), work_(work), first_row_(first_row) {
    const float scale = params.scale * params.k_scale.of_head(work.kv_head);
    const float scale_log2 = scale * gpu::kLog2E;
    const bool usable = scale_log2 >= FLT_MIN && scale_log2 <= FLT_MAX;
    changed_ = __any_sync(kWholeWarp, params.softcap != 0 || params.alibi_slopes || !usable);
    scale_ = changed_ ? scale : scale_log2;
    const int positions[2] = {work.position(row(0).query), work.position(row(1).query)};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      seen_[half] = params.visibility.band.seen_by(positions[half], work.keys.length);
    if (params.visibility.prefix_count != 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        seen_[half] = params.visibility.seen_by_any(work.sequence, positions[half], positions[half],
                                                    work.keys.length);
      }
    }
#pragma unroll
    for (KeyRange& seen : seen_)
      seen = params.lists.keys != nullptr ? work.run
                                          : KeyRange{seen.begin, min(seen.end, work.run.end)};
    clear_ = {__reduce_max_sync(kWholeWarp, max(seen_[0].begin, seen_[1].begin)),
              __reduce_min_sync(kWholeWarp, min(seen_[0].end, seen_[1].end))};
  }

  __device__ float scale_log2() const { return changed_ ? gpu::kLog2E : scale_; }

  /// Under ALiBi nearly every tile has a larger maximum than the one before.
  __device__ bool rising() const { return static_cast<bool>(params_.alibi_slopes); }

  /// Whether the scores of these keys need no adjusting.
  __device__ bool leaves(int first_key, int keys) const {
    return first_key >= clear_.begin && first_key + keys <= clear_.end && !changed_;
  }

  template <int kCount>
  __device__ void adjust(float (&scores)[kCount], int first_key) const {
    if (leaves(first_key, 2 * kCount)) return;
    if (changed_) {
      scale_and_cap(scores);
      if (params_.alibi_slopes) add_alibi(scores, first_key);
    }
    gpu::hide_unseen(scores, seen_, clear_, first_key);
  }

 private:
  __device__ Row row(int half) const {
    return work_.row(params_, first_row_ + lane_index() / 4 + 8 * half);
  }

  template <int kCount>
  __device__ void scale_and_cap(float (&scores)[kCount]) const {
    const float cap = params_.softcap;
    const float factor = cap == 0 ? scale_ : __fdividef(scale_, cap);
#pragma unroll
    for (float& score : scores) score *= factor;
    if (cap == 0) return;
    float largest = 0;
#pragma unroll
    for (const float score : scores) largest = fmaxf(largest, fabsf(score));
    if (__all_sync(kWholeWarp, largest < gpu::kNearZero)) {
#pragma unroll
      for (float& score : scores) score = cap * gpu::tanh_near_zero(score);
    } else {
#pragma unroll
      for (float& score : scores) score = cap * gpu::capped_tanh(score);
    }
  }

  /// Each lane finds the key of one column in 32, since with `indices` that takes a load.
  template <int kCount>
  __device__ void add_alibi(float (&scores)[kCount], int first_key) const {
    const gpu::Array& all = params_.alibi_slopes;
    const float slopes[] = {all.real(all.at(row(0).head)), all.real(all.at(row(1).head))};
    const int top = work_.row(params_, first_row_).query;
    const float below[] = {static_cast<float>(row(0).query - top),
                           static_cast<float>(row(1).query - top)};
    const int* list =
        params_.lists.keys == nullptr ? nullptr : params_.lists.of(work_.listed_token(params_));
#pragma unroll
    for (int first = 0; first < kCount; first += kWarpSize / 2) {
      int key = first_key + 2 * first + lane_index();
      if (list != nullptr && key < work_.run.end) key = list[key];
      const auto own = static_cast<float>(work_.position(top) - key);
#pragma unroll
      for (int i = 0; i < kWarpSize / 2 && first + i < kCount; i += 4) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const float distance = __shfl_sync(kWholeWarp, own, 2 * (lane_index() % 4) + 2 * i + odd);
          scores[first + i + odd] -= slopes[0] * fabsf(distance + below[0]);
          scores[first + i + odd + 2] -= slopes[1] * fabsf(distance + below[1]);
        }
      }
    }
  }

  const Params& params_;
  const PackedWork& work_;
  int first_row_;
  bool changed_;      // Scores reach the softmax already scaled.
  float scale_;       // The one that is applied here if so, and else the softmax's.
  KeyRange seen_[2];  // By this lane's two rows.
  KeyRange clear_;    // By all of the warp's.
};

}  // namespace regard::hopper
