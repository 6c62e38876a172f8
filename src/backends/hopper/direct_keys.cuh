// A direct tile's keys and values: how each warp loads 16 of them, and multiplies by any 16.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

inline constexpr int kStepKeys = 16;

inline constexpr int kDirectPanelBytes = kResolvedTile.keys * kWideBytes;

/// A key and then its value make one row of 16-byte chunks, which lies in swizzled panels.
__device__ inline SharedAddress chunk_of(SharedAddress rows, int row, int chunk) {
  return rows + swizzled(row, chunk);
}

/// Moves such an address by a constant number of chunks, whose bits its own chunk lacks.
__device__ inline SharedAddress chunks_on(SharedAddress address, int chunks) {
  return (address ^ chunks % kChunksPerRow * kChunkBytes) +
         chunks / kChunksPerRow * kDirectPanelBytes;
}

/// The first half of the lanes find a key each, and the second half their values.
template <TileShape kShape>
class DirectLoader {
 public:
  __device__ DirectLoader(const Params& params, const Work& work, int warp)
      : params_(params),
        work_(work),
        key_(work.first_key + warp * kStepKeys + lane_index() % kStepKeys) {
    locate();
    base_ = work.base(params, array());
  }

  /// Starts copying the warp's keys of the next tile to `rows`, unless they begin at `end` or
  /// later.
  __device__ void send(SharedAddress rows, int end) {
    constexpr int kChunks = DirectStorage<kShape>::kRowBytes / 2 / 16;
    constexpr int kLanes = kChunks < 8 ? kChunks : 8;  // For each row.
    if (warp_uniform(key_) < end) {
      const std::byte* own = params_.pages.row(place_, array(), base_);
      key_ += kShape.keys;
      locate();
      const int lane = lane_index_here();
      const int chunk = lane % kLanes;
#pragma unroll
      for (int first = 0; first < 2 * kStepKeys; first += kWarpSize / kLanes) {
        const int side = first / kStepKeys;
        const int bytes = (side == 0 ? params_.head_size : params_.value_size) * kShape.cache_bytes;
        const std::byte* from = from_lane(own, first + lane / kLanes);
        const SharedAddress to = chunk_of(rows, first % kStepKeys + lane / kLanes, chunk);
#pragma unroll
        for (int base = 0; base < kChunks; base += kLanes) {
          copy_async(chunks_on(to, side * kChunks + base), from + (base + chunk) * 16,
                     from != nullptr && (base + chunk) * 16 < bytes);
        }
      }
    }
    copy_async_commit();
  }

 private:
  __device__ const Array& array() const {
    return lane_index_here() < kStepKeys ? params_.k : params_.v;
  }

  __device__ void locate() {
    const bool real = key_ >= work_.run.begin && key_ < work_.run.end;
    place_ = params_.pages.locate(params_.pages.table.at(work_.sequence), real ? key_ : -1);
  }

  const Params& params_;
  const Work& work_;
  int key_;
  KeyPlace place_;
  const std::byte* base_;
};

/// A strip of 16 queries, in registers. A sum over channels may take them in any order, so each
/// lane takes whole chunks of the queries and the keys.
template <class Element, TileShape kShape>
class DirectProducts {
 public:
  static constexpr bool kFp8 = kShape.cache_bytes == 1;

  /// fp8 widens to float16 in a quarter of the instructions, and weights can be of either type.
  using Weight = std::conditional_t<kFp8, __half, Element>;
  using Output = Fragment<kShape.value_size>;

  __device__ DirectProducts(const Params& params, const Work& work, int first_row) {
    for_each_half([&](int half) {
      const auto* row = reinterpret_cast<const uint4*>(
          work.address<kTileOf<kShape>>(params, params.q, first_row + lane_row(half)));
#pragma unroll
      for (int n = 0; n < kShape.head_size / 32; ++n) {
        const int eight = (first_chunk() + later_chunk(n / kEights)) * kEights + n % kEights;
        const uint4 words = row != nullptr && 8 * eight < params.head_size ? row[eight] : uint4{};
        queries_[2 * n][half] = words.x, queries_[2 * n][2 + half] = words.y;
        queries_[2 * n + 1][half] = words.z, queries_[2 * n + 1][2 + half] = words.w;
      }
    });
  }

  __device__ void score(Fragment<kStepKeys>& scores, SharedAddress rows) const {
    // Two sums halve the chain of products, where there are registers for them.
    Fragment<kStepKeys> second{};
    Fragment<kStepKeys>& odd = kShape.head_size > 128 ? scores : second;
    scores = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 4) {
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 8) {
        const SharedAddress own = chunk_of(rows, lane_row(0), first_chunk());
        const uint4 loaded = load_shared(chunks_on(own, later_chunk(chunk / 4)) + key * kWideBytes);
#pragma unroll
        for (int n = 0; n < kEights; ++n) {
          const uint2 bytes = n == 0 ? uint2{loaded.x, loaded.y} : uint2{loaded.z, loaded.w};
          const uint4 b = kFp8 ? widen<Element>(bytes, __NV_E4M3) : loaded;
          const int step = 2 * (chunk / 4 * kEights + n);
          mma<Element>(scores.block(key), queries_[step], b.x, b.y);
          mma<Element>(odd.block(key), queries_[step + 1], b.z, b.w);
        }
      }
    }
    if (&odd == &scores) return;
    scores.for_each([&](float& score, int half, int column) { score += odd.at(half, column); });
  }

  /// From fp8, the first eight of every 16 columns get the even channels, and the others the odd.
  __device__ static void mix(Output& output, const PackedFragment<Weight, kStepKeys>& weights,
                             SharedAddress rows) {
    const SharedAddress own = chunk_of(rows, lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      std::uint32_t b[4];
      load_matrices_transposed(b, chunks_on(own, kChunks + chunk));
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int channel = 8 * kEights * (chunk + n);
        if constexpr (kFp8) {
          const auto by_channel = [](std::uint32_t four) { return __byte_perm(four, 0, 0x3120); };
          const uint4 wide =
              widen<__half>({by_channel(b[2 * n]), by_channel(b[2 * n + 1])}, __NV_E4M3);
          mma<Weight>(output.block(channel), weights.block(0), wide.x, wide.z);
          mma<Weight>(output.block(channel + 8), weights.block(0), wide.y, wide.w);
        } else {
          mma<Weight>(output.block(channel), weights.block(0), b[2 * n], b[2 * n + 1]);
        }
      }
    }
  }

  /// Writes the lane's part of one row, in the order of its channels.
  __device__ static void store(float* row, const Output& output, int half) {
#pragma unroll
    for (int first = 0; first < kShape.value_size; first += 8 * kEights) {
      const float2 pair = output.pair(half, first);
      if constexpr (kFp8) {
        const float2 odd = output.pair(half, first + 8);
        reinterpret_cast<float4&>(row[first + 2 * lane_column()]) = {pair.x, odd.x, pair.y, odd.y};
      } else {
        reinterpret_cast<float2&>(row[first + lane_column()]) = pair;
      }
    }
  }

 private:
  static constexpr int kRowBytes = DirectStorage<kShape>::kRowBytes;
  static constexpr int kChunks = kRowBytes / 2 / 16;      // Of a key.
  static constexpr int kEights = 2 / kShape.cache_bytes;  // Of channels, in a chunk.

  // The chunks of a key that this lane takes. Every other one keeps two rows on different banks.
  __device__ static int first_chunk() { return lane_index() % 4 * (kChunks > 4 ? 2 : 1); }
  static constexpr int later_chunk(int nth) { return nth / 2 * kChunksPerRow + nth % 2; }

  std::uint32_t queries_[kShape.head_size / 16][4];
};

}  // namespace regard::hopper
