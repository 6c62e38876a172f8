// The loads and products of a tile whose heads are more than a warp's registers hold. Its warps
// share the rows, and each takes some of the channels in both products.
#pragma once

#include <cstddef>

#include "backends/cuda/products.cuh"
#include "backends/cuda/rows.cuh"
#include "backends/cuda/source.cuh"

namespace regard::cuda {

/// Keys and values take turns to load, as in `TensorCores`. Where the values lie in the keys, the
/// two places hold one tile of keys each instead.
template <class ElementType, std::size_t kIndex>
class WideCores {
 public:
  using Element = ElementType;
  static constexpr TileShape kShape = kShapes[kIndex];
  static constexpr Tile kTile = kShape.tile();

  static constexpr bool kHoldsTwoKeyTiles = kShape.head_size <= kShape.value_size * 3 / 2;
  static constexpr int kKeyPitch = pitch_of<Element>(kShape.head_size);
  static constexpr int kValuePitch =
      kHoldsTwoKeyTiles ? kKeyPitch : pitch_of<Element>(kShape.value_size);

  struct alignas(16) Shared {
    std::byte queries[kShape.rows()][kKeyPitch];
    std::byte keys[kShape.keys][kKeyPitch];
    std::byte values[kShape.keys][kValuePitch];
    float4 scores[kShape.warps][kShape.strips][kShape.keys / 8][kWarpSize];
  };

  __device__ WideCores(const Job& job, const PlacedWork& work, Shared& shared, int warp)
      : job_(job), work_(work), shared_(shared), warp_(warp) {
    constexpr int kRows = kShape.rows() / kShape.warps;
    const std::byte* row = work.address<kTile>(job, job.q, warp * kRows + lane_index());
    copy_rows<sizeof(Element), kRows, kShape.head_size, kKeyPitch>(shared.queries[warp * kRows],
                                                                   row, job.head_size);
    locate(work.first_key);
    load_keys(shared_.keys[0]);
  }

  /// As `TensorCores::score`. Every warp gets the same bits.
  __device__ bool score(Fragment<kShape.keys> (&scores)[kShape.strips], int /*first_key*/,
                        int next_key, bool /*has_rows*/) {
    constexpr int kDepth = kShape.head_size / kShape.warps;
    const bool more = next_key < work_.run.end;
    std::byte* keys = swapped_ ? shared_.values[0] : shared_.keys[0];
    const KeyPlace own = place_;
    locate(next_key);
    copy_async_wait_all();
    __syncthreads();
    if (!latent()) {
      Values::copy(shared_.values[warp_ * kWarpKeys], job_.pages.row(own, job_.v, work_.v),
                   job_.value_size - work_.first_channel, job_.v.dtype);
    } else if (swapped_ = !swapped_; more) {
      load_keys(swapped_ ? shared_.values[0] : shared_.keys[0]);
    }
    widen<Keys>(keys + warp_ * kWarpKeys * kKeyPitch);
    const int offset = warp_ * kDepth * sizeof(Element);
    Products<Element>::template score<kDepth, kKeyPitch>(scores, shared_.queries[0] + offset,
                                                         keys + offset);
    for_each_block(scores, [&](float* four, int strip, int block) {
      shared_.scores[warp_][strip][block][lane_index()] = {four[0], four[1], four[2], four[3]};
    });
    if (!latent()) copy_async_wait_all();
    __syncthreads();
    if (!latent()) {
      if (more) load_keys(keys);
      widen<Values>(shared_.values[warp_ * kWarpKeys]);
    }
    for_each_block(scores, [&](float* four, int strip, int block) {
      float4 sum = shared_.scores[0][strip][block][lane_index()];
#pragma unroll
      for (int warp = 1; warp < kShape.warps; ++warp) {
        const auto [x, y, z, w] = shared_.scores[warp][strip][block][lane_index()];
        sum = {sum.x + x, sum.y + y, sum.z + z, sum.w + w};
      }
      four[0] = sum.x, four[1] = sum.y, four[2] = sum.z, four[3] = sum.w;
    });
    return more;
  }

  __device__ void mix(Fragment<kShape.warp_channels()> (&output)[kShape.strips],
                      const PackedFragment<Element, kShape.keys> (&weights)[kShape.strips]) const {
    const std::byte* values = swapped_ ? shared_.keys[0] : shared_.values[0];
    Products<Element>::template mix<kValuePitch>(
        output, weights, values + warp_ * kShape.warp_channels() * sizeof(Element));
  }

 private:
  static constexpr int kWarpKeys = kShape.keys / kShape.warps;  // That each warp loads.

  using Keys = CachedRows<Element, kWarpKeys, kShape.head_size, kKeyPitch, true>;
  using Values = CachedRows<Element, kWarpKeys, kShape.value_size, kValuePitch, true>;

  __device__ bool latent() const {
    return kHoldsTwoKeyTiles && job_.latent && job_.value_size <= kShape.value_size;
  }

  template <class Visit>
  __device__ static void for_each_block(Fragment<kShape.keys> (&scores)[kShape.strips],
                                        Visit visit) {
#pragma unroll
    for (int strip = 0; strip < kShape.strips; ++strip) {
#pragma unroll
      for (int block = 0; block < kShape.keys / 8; ++block)
        visit(scores[strip].block(8 * block), strip, block);
    }
  }

  __device__ void locate(int first_key) {
    const int key = warp_ * kWarpKeys + min(lane_index(), kWarpKeys - 1);
    place_ = work_.locate<kTile>(job_, first_key + key);
  }

  __device__ void load_keys(std::byte* to) const {
    Keys::copy(to + warp_ * kWarpKeys * kKeyPitch, job_.pages.row(place_, job_.k, work_.k),
               job_.head_size, job_.k.dtype);
  }

  template <class Rows>
  __device__ void widen(std::byte* rows) const {
    if (!is_fp8(job_.k.dtype)) return;
    Rows::widen(rows, job_.k.dtype);
    __syncthreads();
  }

  const Job& job_;
  const PlacedWork& work_;
  Shared& shared_;
  int warp_;
  KeyPlace place_;        // Of this lane's key in the tile that is loading.
  bool swapped_ = false;  // The keys that are loading go where the values would.
};

}  // namespace regard::cuda
