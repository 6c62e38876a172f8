// Masks and score options, on one strip of 16 rows.
#pragma once

#include <cfloat>
#include <cmath>

#include "backends/cuda/params.cuh"
#include "gpu/attention/logits.cuh"
#include "gpu/attention/scale.hpp"

namespace regard::cuda {

/// What a mask adds to a score. Out of line: its dtypes would multiply the size of every kernel.
__device__ __noinline__ inline float additive_mask(const Array& mask, const std::byte* entry) {
  return mask.real(entry);
}

/// Applies every option in the contract's order, and leaves scores in base 2. `strip_row` is the
/// strip's first row in the tile.
template <int kCount>
__device__ void apply_options(float (&scores)[kCount], const Params& params, const Work& work,
                              int strip_row, int first_column) {
  const ScoreOptions& options = params.options;
  const int lane_column = first_column + 2 * (lane_index() % 4);
  const float scale = options.scale * options.k_scale.of_head(work.kv_head);
#pragma unroll
  for (float& score : scores) score *= scale;
  if (options.softcap != 0) {
    const float inverse = 1 / options.softcap;
#pragma unroll
    for (float& score : scores) score = options.softcap * gpu::capped_tanh(score * inverse);
  }

  // The keys of this lane's columns, which its two rows share; negative where there is none.
  int keys[kCount / 2];
#pragma unroll
  for (int n = 0; n < kCount / 2; ++n) {
    const int column = lane_column + 8 * (n / 2) + n % 2;
    keys[n] = column < work.columns.end ? column : -1;
    if (work.key_list != nullptr && keys[n] >= 0) keys[n] = work.key_list[column];
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto each = [&](auto change) {
#pragma unroll
      for (int n = 0; n < kCount / 2; ++n) change(scores[4 * (n / 2) + 2 * half + n % 2], keys[n]);
    };
    const Row row = work.row(params, strip_row + lane_index() / 4 + 8 * half);
    const int position = work.position(row.query);
    KeyRange seen{0, 0};
    if (row.real)
      seen = params.visibility.seen_by_any(work.sequence, position, position, work.keys.length);
    if (options.mask)
      seen.end = row.query < options.mask_queries ? min(seen.end, options.mask_keys) : 0;
    const auto visible = [seen](int key) { return key >= seen.begin && key < seen.end; };

    if (options.alibi_slopes && row.real) {
      const float slope = options.alibi_slopes.real(options.alibi_slopes.at(row.head));
      each(
          [&](float& score, int key) { score -= slope * static_cast<float>(abs(position - key)); });
    }
    if (options.mask) {
      const std::byte* entries = options.mask.at(work.sequence, row.head, row.query);
      const std::int64_t stride = options.mask.strides[3];
      if (options.mask.dtype == DType::boolean) {
        each([&](float& score, int key) {
          if (visible(key) && entries[key * stride] == std::byte{0}) score = -INFINITY;
        });
      } else {
        each([&](float& score, int key) {
          const float term = visible(key) ? additive_mask(options.mask, entries + key * stride) : 0;
          score = term == -INFINITY ? term : score + term;
        });
      }
    }
    each([&](float& score, int key) {
      // The lowest float is a common mask value, and must stay finite in base 2.
      const float in_base_2 = score < -FLT_MAX / 2 ? -FLT_MAX : score * gpu::kLog2E;
      score = visible(key) && score != -INFINITY ? in_base_2 : -INFINITY;
    });
  }
}

template <int kCount>
__device__ void apply_band(float (&scores)[kCount], const Params& params, const Work& work,
                           int strip_row, KeyRange clear, int first_key) {
  const int lane_row = strip_row + lane_index() / 4;
  const auto seen_by = [&](int row) {
    return params.visibility.band.seen_by(work.position(work.row(params, row).query),
                                          work.keys.length);
  };
  gpu::hide_unseen(scores, {seen_by(lane_row), seen_by(lane_row + 8)}, clear, first_key);
}

}  // namespace regard::cuda
