// The loads and products of a tile, with `cp.async` and `mma.sync`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/source.cuh"
#include "gpu/arch/sm80.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::cuda {

/// Keys load while the previous values are multiplied, and values while their keys are.
template <class ElementType, std::size_t kIndex>
class TensorCores {
 public:
  using Element = ElementType;
  static constexpr TileShape kShape = kShapes[kIndex];
  static constexpr int kMostSharedBytes = 99 * 1024;  // SM 8.6 and 12.0.
  static constexpr Tile kTile = kShape.tile();

  /// An odd number of 16-byte chunks in a row puts eight rows in different banks.
  static constexpr int kKeyPitch = 2 * kShape.head_size + 16;
  static constexpr int kValuePitch = 2 * kShape.value_size + 16;

  struct alignas(16) Shared {
    std::byte queries[kShape.rows()][kKeyPitch];
    std::byte keys[kShape.keys][kKeyPitch];
    std::byte values[kShape.keys][kValuePitch];
  };

  __device__ TensorCores(const Job& job, const PlacedWork& work, Shared& shared, int warp)
      : job_(job), work_(work), shared_(shared), warp_(warp) {
    const std::byte* row = work.address<kTile>(job, job.q, warp * kWarpRows + lane_index());
    copy_rows<kWarpRows, kShape.head_size>(shared.queries[warp * kWarpRows], row, job.head_size);
    locate(work.first_key);
    load_keys();
  }

  /// scores = Q Kᵀ, for one key tile; a warp with no rows only loads. True if another follows.
  __device__ bool score(Fragment<kShape.keys> (&scores)[kShape.strips], int /*first_key*/,
                        int next_key, bool has_rows) {
    wait_for_loads();

    copy_cached<kShape.value_size>(shared_.values[warp_ * kWarpKeys],
                                   job_.pages.row(place_, job_.v, work_.v),
                                   job_.value_size - work_.first_channel);
    locate(next_key);
    if (has_rows) multiply_keys(scores);
    wait_for_loads();
    const bool more = next_key < work_.run.end;
    if (more) load_keys();
    return more;
  }

  /// output += P V
  __device__ void mix(Fragment<kShape.value_size> (&output)[kShape.strips],
                      const PackedFragment<Element, kShape.keys> (&weights)[kShape.strips]) const {
    const int lane = lane_index();
    const SharedAddress values = shared_address(shared_.values[lane % 16] + lane / 16 * 16);
#pragma unroll
    for (int key = 0; key < kShape.keys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < kShape.value_size; channel += 16) {
        std::uint32_t b[4];
        load_matrices_transposed(b, values + key * kValuePitch + 2 * channel);
#pragma unroll
        for (int strip = 0; strip < kShape.strips; ++strip) {
          mma<Element>(output[strip].block(channel), weights[strip].block(key), b[0], b[1]);
          mma<Element>(output[strip].block(channel + 8), weights[strip].block(key), b[2], b[3]);
        }
      }
    }
  }

 private:
  static constexpr int kWarpRows = kShape.warp_rows();
  static constexpr int kWarpKeys = kShape.keys / kShape.warps;  // That each warp loads.

  /// Lane r holds the address of row r. Null rows, and channels past `channels`, become zeros.
  /// Neighbouring lanes take neighbouring chunks of eight channels.
  template <int kRows, int kChannels>
  __device__ static void copy_rows(std::byte* to, const std::byte* own, int channels) {
    constexpr int kChunks = kChannels / 8;
    constexpr int kLanesPerRow =
        kChunks % 8 != 0 && kRows % 8 == 0 ? (kChunks % 4 == 0 || kRows % 16 != 0 ? 4 : 2) : 8;
    static_assert(kRows <= kWarpSize && kRows * kLanesPerRow % kWarpSize == 0);
#pragma unroll
    for (int first = 0; first < kRows; first += kWarpSize / kLanesPerRow) {
      const int row = first + lane_index() / kLanesPerRow;
      const std::byte* address = from_lane(own, row);
#pragma unroll
      for (int base = 0; base < kChunks; base += kLanesPerRow) {
        const int chunk = base + lane_index() % kLanesPerRow;
        if (base + kLanesPerRow > kChunks && chunk >= kChunks) continue;
        copy_async(shared_address(to) + row * (2 * kChannels + 16) + 16 * chunk,
                   address + 16 * chunk, address != nullptr && 8 * chunk < channels);
      }
    }
  }

  /// Keys or values, which may be fp8.
  template <int kChannels>
  __device__ void copy_cached(std::byte* to, const std::byte* own, int channels) const {
    if (!kTile.support.fp8 || !is_fp8(job_.k.dtype))
      return copy_rows<kWarpKeys, kChannels>(to, own, channels);
    const auto format = job_.k.dtype == DType::float8_e4m3 ? __NV_E4M3 : __NV_E5M2;
    constexpr int kChunks = kChannels / 8;
    static_assert(!kTile.support.fp8 || kWarpKeys * kChunks % kWarpSize == 0);
#pragma unroll 2
    for (int i = lane_index(); i < kWarpKeys * kChunks; i += kWarpSize) {
      const int chunk = i % kChunks;
      const std::byte* address = from_lane(own, i / kChunks);
      uint2 bytes{};
      if (address != nullptr && 8 * chunk < channels)
        bytes = __ldg(reinterpret_cast<const uint2*>(address) + chunk);
      reinterpret_cast<uint4*>(to + i / kChunks * (2 * kChannels + 16))[chunk] =
          widen<Element>(bytes, format);
    }
  }

  __device__ void locate(int first_key) {
    const int key = warp_ * kWarpKeys + min(lane_index(), kWarpKeys - 1);
    place_ = work_.locate<kTile>(job_, first_key + key);
  }

  __device__ void load_keys() const {
    copy_cached<kShape.head_size>(shared_.keys[warp_ * kWarpKeys],
                                  job_.pages.row(place_, job_.k, work_.k), job_.head_size);
  }

  __device__ static void wait_for_loads() {
    copy_async_wait_all();
    __syncthreads();
  }

  __device__ void multiply_keys(Fragment<kShape.keys> (&scores)[kShape.strips]) const {
    const int lane = lane_index();
    const SharedAddress queries =
        shared_address(shared_.queries[warp_ * kWarpRows + lane % 16] + lane / 16 * 16);
    const SharedAddress keys =
        shared_address(shared_.keys[lane % 8 + lane / 16 * 8] + lane / 8 % 2 * 16);
#pragma unroll
    for (auto& strip : scores) strip = {};
#pragma unroll
    for (int channel = 0; channel < kShape.head_size; channel += 16) {
      std::uint32_t a[kShape.strips][4];
#pragma unroll
      for (int strip = 0; strip < kShape.strips; ++strip) {
        load_matrices(a[strip], queries + strip * kFragmentRows * kKeyPitch + 2 * channel);
      }
#pragma unroll
      for (int key = 0; key < kShape.keys; key += 16) {
        std::uint32_t b[4];
        load_matrices(b, keys + key * kKeyPitch + 2 * channel);
#pragma unroll
        for (int strip = 0; strip < kShape.strips; ++strip) {
          mma<Element>(scores[strip].block(key), a[strip], b[0], b[1]);
          mma<Element>(scores[strip].block(key + 8), a[strip], b[2], b[3]);
        }
      }
    }
  }

  const Job& job_;
  const PlacedWork& work_;
  Shared& shared_;
  int warp_;
  KeyPlace place_;  // Of this lane's key in the tile that is loading.
};

}  // namespace regard::cuda
