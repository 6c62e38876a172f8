// The loads and products of a tile whose warps each have their own rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/products.cuh"
#include "backends/cuda/rows.cuh"
#include "backends/cuda/source.cuh"

namespace regard::cuda {

/// Keys load while the previous values are multiplied, and values while their keys are.
template <class ElementType, std::size_t kIndex>
class TensorCores {
 public:
  using Element = ElementType;
  static constexpr TileShape kShape = kShapes[kIndex];
  static constexpr Tile kTile = kShape.tile();

  static constexpr int kKeyPitch = pitch_of<Element>(kShape.head_size);
  static constexpr int kValuePitch = pitch_of<Element>(kShape.value_size);

  struct alignas(16) Shared {
    std::byte queries[kShape.rows()][kKeyPitch];
    std::byte keys[kShape.keys][kKeyPitch];
    std::byte values[kShape.keys][kValuePitch];
  };

  __device__ TensorCores(const Job& job, const PlacedWork& work, Shared& shared, int warp)
      : job_(job), work_(work), shared_(shared), warp_(warp) {
    const std::byte* row = work.address<kTile>(job, job.q, warp * kWarpRows + lane_index());
    copy_rows<sizeof(Element), kWarpRows, kShape.head_size, kKeyPitch>(
        shared.queries[warp * kWarpRows], row, job.head_size);
    locate(work.first_key);
    load_keys();
  }

  /// scores = Q Kᵀ, for one key tile; a warp with no rows only loads. Copies that were started
  /// before have then landed. True if another tile follows.
  __device__ bool score(Fragment<kShape.keys> (&scores)[kShape.strips], int /*first_key*/,
                        int next_key, bool has_rows) {
    wait_for_loads();
    Values::copy(shared_.values[warp_ * kWarpKeys], job_.pages.row(place_, job_.v, work_.v),
                 job_.value_size - work_.first_channel, job_.v.dtype);
    locate(next_key);
    widen<Keys>(shared_.keys[warp_ * kWarpKeys]);
    if (has_rows) {
      Products<Element>::template score<kShape.head_size, kKeyPitch>(
          scores, shared_.queries[warp_ * kWarpRows], shared_.keys[0]);
    }
    wait_for_loads();
    const bool more = next_key < work_.run.end;
    if (more) load_keys();
    widen<Values>(shared_.values[warp_ * kWarpKeys]);
    return more;
  }

  __device__ void mix(Fragment<kShape.value_size> (&output)[kShape.strips],
                      const Operand<Element, kShape.keys> (&weights)[kShape.strips]) const {
    Products<Element>::template mix<kValuePitch>(output, weights, shared_.values[0]);
  }

 private:
  static constexpr int kWarpRows = kShape.warp_rows();
  static constexpr int kWarpKeys = kShape.keys / kShape.warps;  // That each warp loads.

  using Keys = CachedRows<Element, kWarpKeys, kShape.head_size, kKeyPitch, kTile.support.fp8>;
  using Values = CachedRows<Element, kWarpKeys, kShape.value_size, kValuePitch, kTile.support.fp8>;

  __device__ void locate(int first_key) {
    const int key = warp_ * kWarpKeys + min(lane_index(), kWarpKeys - 1);
    place_ = work_.locate<kTile>(job_, first_key + key);
  }

  __device__ void load_keys() const {
    Keys::copy(shared_.keys[warp_ * kWarpKeys], job_.pages.row(place_, job_.k, work_.k),
               job_.head_size, job_.k.dtype);
  }

  template <class Rows>
  __device__ void widen(std::byte* rows) const {
    if constexpr (kTile.support.fp8) {
      if (!is_fp8(job_.k.dtype)) return;
      Rows::widen(rows, job_.k.dtype);
      __syncthreads();
    }
  }

  __device__ static void wait_for_loads() {
    copy_async_wait_all();
    __syncthreads();
  }

  const Job& job_;
  const PlacedWork& work_;
  Shared& shared_;
  int warp_;
  KeyPlace place_;  // Of this lane's key in the tile that is loading.
};

}  // namespace regard::cuda
