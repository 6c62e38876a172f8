// A direct tile's two products on `mma.sync`, for 16 keys at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/hopper/direct_stream.cuh"
#include "gpu/arch/wgmma.cuh"

namespace regard::hopper {

/// A strip of 16 queries, in registers. A sum over channels may take them in any order, so each
/// lane takes whole chunks of the queries and the keys. Of a halved tile's, a warp takes every
/// other chunk for the scores, and an eighth of the channels for the output.
template <class Element, TileShape kShape>
class DirectProducts {
 public:
  static constexpr bool kFp8 = kShape.cache_bytes == 1;

  /// fp8 widens to float16 in a quarter of the instructions, so the products are of that type.
  using Weight = std::conditional_t<kFp8, __half, Element>;
  static constexpr int kChannels =
      kShape.value_size / (kShape.halved() ? DirectStorage<kShape>::kConsumerWarps : 1);
  using Output = Fragment<kChannels>;

  __device__ DirectProducts(const Params& params, DirectStorage<kShape>& shared, const Work& work,
                            int first_row)
      : shared_(shared) {
    for_each_half([&](int half) {
      const auto* row = reinterpret_cast<const uint4*>(
          work.address<kTileOf<kShape>>(params, params.q, first_row + lane_row(half)));
#pragma unroll
      for (int n = 0; n < kLaneChunks * kEights; ++n) {
        const int eight = (first_chunk() + later_chunk(n / kEights)) * kEights + n % kEights;
        const uint4 words = row != nullptr && 8 * eight < params.head_size ? row[eight] : uint4{};
        queries_[2 * n][half] = words.x, queries_[2 * n][2 + half] = words.y;
        queries_[2 * n + 1][half] = words.z, queries_[2 * n + 1][2 + half] = words.w;
      }
    });
    if constexpr (kRescales) for_each_half([&](int half) { make_float16(half); });
  }

  __device__ void score(Fragment<kStepKeys>& scores, SharedAddress rows) const {
    // Two sums halve the chain of products, where there are registers for them.
    Fragment<kStepKeys> second{};
    Fragment<kStepKeys>& odd = kChannels > 128 ? scores : second;
    scores = {};
#pragma unroll
    for (int nth = 0; nth < kLaneChunks; ++nth) {
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 8) {
        const SharedAddress own = chunk_of(rows, lane_row(0), first_chunk());
        const uint4 loaded = load_shared(chunks_on(own, later_chunk(nth)) + key * kWideBytes);
#pragma unroll
        for (int n = 0; n < kEights; ++n) {
          const uint2 bytes = n == 0 ? uint2{loaded.x, loaded.y} : uint2{loaded.z, loaded.w};
          const uint4 b = kFp8 ? widen<Weight>(bytes, __NV_E4M3) : loaded;
          const int step = 2 * (nth * kEights + n);
          mma<Weight>(scores.block(key), queries_[step], b.x, b.y);
          mma<Weight>(odd.block(key), queries_[step + 1], b.z, b.w);
        }
      }
    }
    if (&odd != &scores)
      scores.for_each([&](float& score, int half, int column) { score += odd.at(half, column); });
    if constexpr (kRescales) scores.scale_rows(shared_.units[threadIdx.x]);
  }

  /// From fp8, the first eight of every 16 columns get the even channels, and the others the odd.
  __device__ static void mix(Output& output, const std::uint32_t* weights, SharedAddress rows) {
    constexpr int kOwnChunks = kChannels / 8 / kEights;
    const int first = kShape.halved() ? static_cast<int>(threadIdx.x / kWarpSize) * kOwnChunks : 0;
    const SharedAddress own =
        chunk_of(rows + first / kChunksPerRow * kDirectPanelBytes, lane_index() % 16,
                 first % kChunksPerRow + lane_index() / 16);
#pragma unroll
    for (int chunk = 0; chunk < kOwnChunks; chunk += 2) {
      std::uint32_t b[4];
      load_matrices_transposed(b, chunks_on(own, (kShape.latent() ? 0 : kKeyChunks) + chunk));
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int channel = 8 * kEights * (chunk + n);
        if constexpr (kFp8) {
          const auto by_channel = [](std::uint32_t four) { return __byte_perm(four, 0, 0x3120); };
          const uint4 wide =
              widen<__half>({by_channel(b[2 * n]), by_channel(b[2 * n + 1])}, __NV_E4M3);
          mma<Weight>(output.block(channel), weights, wide.x, wide.z);
          mma<Weight>(output.block(channel + 8), weights, wide.y, wide.w);
        } else {
          mma<Weight>(output.block(channel), weights, b[2 * n], b[2 * n + 1]);
        }
      }
    }
  }

  /// Puts the columns in the order of their channels.
  __device__ static Output in_order(const Output& mixed) {
    if constexpr (!kFp8) return mixed;
    Output output;
    output.for_each([&](float& element, int half, int column) {
      const int lane = lane_index() / 4 * 4 + column % 16 / 4 + lane_index() % 4 / 2;
      const int first = column / 16 * 16 + column % 2 * 8;
      const float low = from_lane(mixed.at(half, first), lane);
      const float high = from_lane(mixed.at(half, first + 1), lane);
      element = lane_index() % 2 == 0 ? low : high;
    });
    return output;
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
  static constexpr int kRowChunks = DirectStorage<kShape>::kRowBytes / kChunkBytes;
  static constexpr int kKeyChunks = kRowChunks / (kShape.latent() ? 1 : 2);
  static constexpr int kChunks = kKeyChunks / kShape.warpgroups;  // That a warp takes of a key.
  static constexpr int kLaneChunks = kChunks / 4;                 // And a lane.
  static constexpr int kEights = 2 / kShape.cache_bytes;          // Of channels, in a chunk.

  static constexpr bool kRescales = !std::is_same_v<Weight, Element>;

  /// Scales a bfloat16 row by a power of two to the top of float16's range. That is exact for all
  /// channels within 2^31 of its largest.
  __device__ void make_float16(int half) {
    constexpr std::uint32_t kSigns = 0x80008000;
    constexpr int kTop = 14;
    constexpr int kBias = 127;
    constexpr int kMantissa = 23;
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (std::uint32_t (&four)[4] : queries_) visit(four[half]), visit(four[2 + half]);
    };
    std::uint32_t least = kSigns;
    for_each_pair([&](std::uint32_t pair) { least = lesser<Element>(least, pair | kSigns); });
    const auto [low, high] = unpack<Element>(least);
    const float largest =
        row_reduce(-fminf(low, high), [](float a, float b) { return fmaxf(a, b); });
    const int exponent = max(__float_as_int(largest) >> kMantissa, kTop + 1) - kTop;
    shared_.units[threadIdx.x][half] = __int_as_float(exponent << kMantissa);
    const float factor = __int_as_float((2 * kBias - exponent) << kMantissa);
    for_each_pair([factor](std::uint32_t& pair) {
      const auto [first, second] = unpack<Element>(pair);
      pair = pack<__half>(first * factor, second * factor);
    });
  }

  // The chunks of a key that this lane takes. Every other one keeps two rows on different banks.
  __device__ static int first_chunk() {
    const int warpgroup = kShape.halved() ? static_cast<int>(threadIdx.x / kWarpgroupSize) : 0;
    return lane_index() % 4 * (kChunks > 4 ? 2 : 1) + warpgroup;
  }
  static constexpr int later_chunk(int nth) {
    return kShape.halved() ? nth * kChunksPerRow : nth / 2 * kChunksPerRow + nth % 2;
  }

  DirectStorage<kShape>& shared_;
  std::uint32_t queries_[2 * kLaneChunks * kEights][4];
};

}  // namespace regard::hopper
