// A request as the kernels see it.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "gpu/attention/array.cuh"
#include "gpu/attention/mask.cuh"
#include "gpu/attention/pages.cuh"
#include "gpu/attention/partials.cuh"
#include "gpu/attention/sequences.cuh"
#include "gpu/tile/tile.hpp"

namespace regard::gpu {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// The scale, in two parts. The softmax applies its part for nothing, and only to differences of
/// scores, which cannot overflow. But that part must be positive, and comes after all options.
struct Scaling {
  float first;  // Multiplies the products.
  float last;   // The softmax's.
  float last_log2;
  bool changes;  // Something is to be done before the softmax.

  __host__ __device__ static Scaling of(float scale, bool options_follow) {
    scale = fmaxf(fminf(scale, FLT_MAX), -FLT_MAX);
    if (options_follow || scale == 0) return {scale, 1, kLog2E, true};
    return {copysignf(1, scale), fabsf(scale), fminf(fabsf(scale) * kLog2E, FLT_MAX), scale < 0};
  }
};

/// The options that change a score.
struct ScoreOptions {
  Scaling scaling;  // Unless `k_scale` has an array.
  bool any;         // Beside the scale.
  float softcap;
  float inverse_softcap;
  Scale k_scale;       // Times the scale.
  Array alibi_slopes;  // [batch, heads]
  Array mask;
  int mask_queries;
  int mask_keys;
  int copied_bytes;           // Of an entry, if `MaskRows` can copy the mask as it is; else 0.
  bool mask_aligned;          // Each of its rows begins on 16 bytes.
  const std::byte* mask_end;  // Of its last entry in memory.

  template <Support kSupport>
  __device__ Scaling scaling_of(int kv_head) const {
    if (!kSupport.has(Feature::kv_scale) || !k_scale.per_head) return scaling;
    return Scaling::of(k_scale.of_head(kv_head), any);
  }
};

struct Problem {
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;
  BatchSpans batch;
  int heads;
  int kv_heads;
  int group;  // Heads for each KV head.
  int head_size;
  int value_size;
  bool latent;       // The values are the leading channels of the keys.
  bool vector_rows;  // Rows of `out` are whole aligned vectors of 16-bit elements.
  Divisor rows_per_token;
  Visibility visibility;
  Pages pages;
  KeyLists lists;
  Partials partials;
  Array sinks;
  Scale v_scale;
  ScoreOptions scores;
  BlockMask block_mask;
  TileMarks marks;

  template <Tile kTile>
  __device__ bool marked() const {
    return kTile.support.masks() && marks.data != nullptr;
  }

  template <Tile kTile>
  __device__ bool lists_keys() const {
    return kTile.support.has(Feature::sparse) && lists.keys != nullptr;
  }

  /// The keys that some query at positions `first` to `last` sees, but for `indices` and `mask`.
  template <Tile kTile>
  __device__ KeyRange seen_by_any(int sequence, int first, int last, int keys) const {
    return kTile.support.has(Feature::mm_prefix)
               ? visibility.seen_by_any(sequence, first, last, keys)
               : visibility.band.seen_by_any(first, last, keys);
  }

  __device__ void write_lse(int sequence, int token, int head, float value) const {
    *reinterpret_cast<float*>(lse.at(sequence, token, head)) = value;
  }
};

}  // namespace regard::gpu
