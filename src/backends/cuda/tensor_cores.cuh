// The loads, products and stores of a tile, with `cp.async` and `mma.sync`.
#pragma once

#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "backends/cuda/keys.cuh"
#include "backends/cuda/params.cuh"
#include "gpu/arch/fp8.cuh"

namespace regard::cuda {

/// Keys load while the previous values are multiplied, and values while their keys are.
template <class ElementType, TileShape kTileShape>
class TensorCores {
 public:
  using Element = ElementType;
  static constexpr TileShape kShape = kTileShape;
  static constexpr int kMostSharedBytes = 99 * 1024;  // SM 8.6 and 12.0.
  static constexpr bool kVectorRows = true;

  /// An odd number of 16-byte chunks in a row puts eight rows in different banks.
  static constexpr int kKeyPitch = 2 * kShape.head_size + 16;
  static constexpr int kValuePitch = 2 * kShape.value_size + 16;
  static_assert(kShape.value_size <= kShape.head_size, "outputs are staged in the queries' rows");

  struct alignas(16) Shared {
    std::byte queries[kShape.rows()][kKeyPitch];
    std::byte keys[kShape.keys][kKeyPitch];
    std::byte values[kShape.keys][kValuePitch];
  };

  __device__ TensorCores(const Params& params, const Work& work, Shared& shared, int warp)
      : params_(params), work_(work), shared_(shared), warp_(warp) {
    const std::byte* row = query_row(params, work, warp * kWarpRows + lane_index());
    copy_rows<kWarpRows, kShape.head_size>(shared.queries[warp * kWarpRows], row, params.head_size);
    locate(work.columns.begin);
    load_keys();
  }

  /// scores = Q Kᵀ, for the tile at `column`; a warp that is not `active` only loads.
  __device__ void score(float (&scores)[kShape.strips][kShape.keys / 2], int column, bool active) {
    wait_for_loads();

    copy_cached<kShape.value_size>(shared_.values[warp_ * kWarpKeys],
                                   params_.pages.row(place_, params_.v, work_.v),
                                   params_.value_size - work_.first_channel);
    locate(column + kShape.keys);
    if (active) multiply_keys(scores);
    wait_for_loads();
    if (column + kShape.keys < work_.columns.end) load_keys();
  }

  /// output += P V
  __device__ void mix(float (&output)[kShape.strips][kShape.value_size / 2],
                      const std::uint32_t (&weights)[kShape.strips][kShape.keys / 4]) const {
    const int lane = lane_index();
    const SharedAddress values = gpu::shared_address(shared_.values[lane % 16] + lane / 16 * 16);
#pragma unroll
    for (int key = 0; key < kShape.keys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < kShape.value_size; channel += 16) {
        std::uint32_t b[4];
        gpu::load_matrices_transposed(b, values + key * kValuePitch + 2 * channel);
#pragma unroll
        for (int strip = 0; strip < kShape.strips; ++strip) {
          gpu::mma<Element>(&output[strip][channel / 2], &weights[strip][key / 4], b[0], b[1]);
          gpu::mma<Element>(&output[strip][channel / 2 + 4], &weights[strip][key / 4], b[2], b[3]);
        }
      }
    }
  }

  /// With no key tile, the first loads are still in flight.
  __device__ void drain() const { gpu::copy_async_wait_all(); }

  /// Writes a warp's rows by way of its queries' shared memory, 16 bytes a lane.
  __device__ void store(const float (&output)[kShape.strips][kShape.value_size / 2]) const {
    const int lane = lane_index();
    auto* rows = &shared_.queries[warp_ * kWarpRows];
    __syncwarp();
#pragma unroll
    for (int strip = 0; strip < kShape.strips; ++strip) {
#pragma unroll
      for (int i = 0; i < kShape.value_size / 2; i += 2) {
        std::byte* row = rows[strip * kStripRows + lane / 4 + 8 * (i / 2 % 2)];
        reinterpret_cast<std::uint32_t*>(row)[gpu::column(i) / 2 + lane % 4] =
            gpu::pack<Element>(output[strip][i], output[strip][i + 1]);
      }
    }
    __syncwarp();
    const Row own = work_.row(params_, warp_ * kWarpRows + lane);
    std::byte* to = own.real ? params_.out.at(work_.sequence, work_.queries.start + own.query,
                                              own.head, work_.first_channel)
                             : nullptr;
    const int channels = params_.value_size - work_.first_channel;
    for_each_chunk<kWarpRows, kShape.value_size>(to, [&](int row, int chunk, std::byte* address) {
      if (address != nullptr && 8 * chunk < channels) {
        reinterpret_cast<uint4*>(address)[chunk] = reinterpret_cast<const uint4*>(rows[row])[chunk];
      }
    });
  }

 private:
  static constexpr int kWarpRows = kShape.strips * kStripRows;
  static constexpr int kWarpKeys = kShape.keys / kShape.warps;  // That each warp loads.

  /// Visits the 8-channel chunks of a warp's rows, where lane r holds the address of row r.
  /// Neighbouring lanes take neighbouring chunks.
  template <int kRows, int kChannels, class Address, class Visit>
  __device__ static void for_each_chunk(Address own, Visit visit) {
    constexpr int kChunks = kChannels / 8;
    constexpr int kLanesPerRow =
        kChunks % 8 != 0 && kRows % 8 == 0 ? (kChunks % 4 == 0 || kRows % 16 != 0 ? 4 : 2) : 8;
    static_assert(kRows <= kWarpSize && kRows * kLanesPerRow % kWarpSize == 0);
#pragma unroll
    for (int first = 0; first < kRows; first += kWarpSize / kLanesPerRow) {
      const int row = first + lane_index() / kLanesPerRow;
      const Address address = from_lane(own, row);
#pragma unroll
      for (int base = 0; base < kChunks; base += kLanesPerRow) {
        const int chunk = base + lane_index() % kLanesPerRow;
        if (base + kLanesPerRow <= kChunks || chunk < kChunks) visit(row, chunk, address);
      }
    }
  }

  /// Null rows, and channels past `channels`, become zeros.
  template <int kRows, int kChannels>
  __device__ static void copy_rows(std::byte* to, const std::byte* own, int channels) {
    const SharedAddress base = gpu::shared_address(to);
    for_each_chunk<kRows, kChannels>(own, [&](int row, int chunk, const std::byte* address) {
      gpu::copy_async(base + row * (2 * kChannels + 16) + 16 * chunk, address + 16 * chunk,
                      address != nullptr && 8 * chunk < channels);
    });
  }

  /// Keys or values, which may be fp8.
  template <int kChannels>
  __device__ void copy_cached(std::byte* to, const std::byte* own, int channels) const {
    if (!kShape.general || !is_fp8(params_.k.dtype))
      return copy_rows<kWarpKeys, kChannels>(to, own, channels);
    const auto format = params_.k.dtype == DType::float8_e4m3 ? __NV_E4M3 : __NV_E5M2;
    constexpr int kChunks = kChannels / 8;
    static_assert(!kShape.general || kWarpKeys * kChunks % kWarpSize == 0);
#pragma unroll 2
    for (int i = lane_index(); i < kWarpKeys * kChunks; i += kWarpSize) {
      const int chunk = i % kChunks;
      const std::byte* address = from_lane(own, i / kChunks);
      uint2 bytes{};
      if (address != nullptr && 8 * chunk < channels)
        bytes = __ldg(reinterpret_cast<const uint2*>(address) + chunk);
      reinterpret_cast<uint4*>(to + i / kChunks * (2 * kChannels + 16))[chunk] =
          gpu::widen<Element>(bytes, format);
    }
  }

  __device__ void locate(int column) {
    place_ = locate_key<kShape.general>(params_, work_,
                                        column + warp_ * kWarpKeys + lane_index() % kWarpKeys);
  }

  __device__ void load_keys() const {
    copy_cached<kShape.head_size>(shared_.keys[warp_ * kWarpKeys],
                                  params_.pages.row(place_, params_.k, work_.k), params_.head_size);
  }

  __device__ static void wait_for_loads() {
    gpu::copy_async_wait_all();
    __syncthreads();
  }

  __device__ void multiply_keys(float (&scores)[kShape.strips][kShape.keys / 2]) const {
    const int lane = lane_index();
    const SharedAddress queries =
        gpu::shared_address(shared_.queries[warp_ * kWarpRows + lane % 16] + lane / 16 * 16);
    const SharedAddress keys =
        gpu::shared_address(shared_.keys[lane % 8 + lane / 16 * 8] + lane / 8 % 2 * 16);
#pragma unroll
    for (auto& strip : scores) {
#pragma unroll
      for (float& score : strip) score = 0;
    }
#pragma unroll
    for (int channel = 0; channel < kShape.head_size; channel += 16) {
      std::uint32_t a[kShape.strips][4];
#pragma unroll
      for (int strip = 0; strip < kShape.strips; ++strip) {
        gpu::load_matrices(a[strip], queries + strip * kStripRows * kKeyPitch + 2 * channel);
      }
#pragma unroll
      for (int key = 0; key < kShape.keys; key += 16) {
        std::uint32_t b[4];
        gpu::load_matrices(b, keys + key * kKeyPitch + 2 * channel);
#pragma unroll
        for (int strip = 0; strip < kShape.strips; ++strip) {
          gpu::mma<Element>(&scores[strip][key / 2], a[strip], b[0], b[1]);
          gpu::mma<Element>(&scores[strip][key / 2 + 4], a[strip], b[2], b[3]);
        }
      }
    }
  }

  const Params& params_;
  const Work& work_;
  Shared& shared_;
  int warp_;
  KeyPlace place_;  // Of this lane's key in the tile that is loading.
};

}  // namespace regard::cuda
