// A warp's two matrix products with `mma.sync`, from rows in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arch/sm80.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::cuda {

using namespace gpu;

/// Where a lane points `load_matrices`, for a left operand or values, and for keys.
template <int kPitch>
__device__ SharedAddress lane_of_rows(const std::byte* rows) {
  return shared_address(rows + lane_index() % 16 * kPitch + lane_index() / 16 * 16);
}

template <int kPitch>
__device__ SharedAddress lane_of_keys(const std::byte* keys) {
  const int lane = lane_index();
  return shared_address(keys + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16);
}

template <class Element>
struct Products {
  /// scores = Q Kᵀ, over `kDepth` channels.
  template <int kDepth, int kPitch, int kKeys, int kStrips>
  __device__ static void score(Fragment<kKeys> (&scores)[kStrips], const std::byte* query_rows,
                               const std::byte* key_rows) {
    const SharedAddress queries = lane_of_rows<kPitch>(query_rows);
    const SharedAddress keys = lane_of_keys<kPitch>(key_rows);
#pragma unroll
    for (auto& strip : scores) strip = {};
#pragma unroll
    for (int channel = 0; channel < kDepth; channel += 16) {
      std::uint32_t a[kStrips][4];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        load_matrices(a[strip], queries + strip * kFragmentRows * kPitch + 2 * channel);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        std::uint32_t b[4];
        load_matrices(b, keys + key * kPitch + 2 * channel);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<Element>(scores[strip].block(key), a[strip], b[0], b[1]);
          mma<Element>(scores[strip].block(key + 8), a[strip], b[2], b[3]);
        }
      }
    }
  }

  /// output += P V
  template <int kPitch, int kChannels, int kKeys, int kStrips>
  __device__ static void mix(Fragment<kChannels> (&output)[kStrips],
                             const PackedFragment<Element, kKeys> (&weights)[kStrips],
                             const std::byte* value_rows) {
    const SharedAddress values = lane_of_rows<kPitch>(value_rows);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += 16) {
        std::uint32_t b[4];
        load_matrices_transposed(b, values + key * kPitch + 2 * channel);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<Element>(output[strip].block(channel), weights[strip].block(key), b[0], b[1]);
          mma<Element>(output[strip].block(channel + 8), weights[strip].block(key), b[2], b[3]);
        }
      }
    }
  }
};

/// The tensor cores read 11 bits of a float32. So each operand is split into those and the rest,
/// and three products give 21 bits.
template <>
struct Products<float> {
  template <int kDepth, int kPitch, int kKeys>
  __device__ static void score(Fragment<kKeys> (&scores)[1], const std::byte* query_rows,
                               const std::byte* key_rows) {
    const SharedAddress queries = lane_of_rows<kPitch>(query_rows);
    const SharedAddress keys = lane_of_keys<kPitch>(key_rows);
    // Each addition to a large sum rounds it towards zero, so the small terms have their own.
    Fragment<kKeys> small{};
    scores[0] = {};
#pragma unroll
    for (int channel = 0; channel < kDepth; channel += 8) {
      std::uint32_t a[4];
      load_matrices(a, queries + 4 * channel);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        std::uint32_t b[4];
        load_matrices(b, keys + key * kPitch + 4 * channel);
        multiply(scores[0].block(key), small.block(key), a, b[0], b[1]);
        multiply(scores[0].block(key + 8), small.block(key + 8), a, b[2], b[3]);
      }
    }
    scores[0].for_each(
        [&](float& score, int half, int column) { score += small.at(half, column); });
  }

  /// A lane's weights are of neighbouring keys, where the product wants them four apart. So the
  /// values are taken in the weights' order.
  template <int kPitch, int kChannels, int kKeys>
  __device__ static void mix(Fragment<kChannels> (&output)[1], const Fragment<kKeys> (&weights)[1],
                             const std::byte* value_rows) {
    constexpr int kSlice = 32;
    const auto* values =
        reinterpret_cast<const std::uint32_t*>(value_rows + lane_column() * kPitch) + lane_row(0);
#pragma unroll
    for (int first = 0; first < kChannels; first += kSlice) {
      Fragment<kSlice> sums{};  // Added outside the tensor cores, which would round them down.
#pragma unroll
      for (int key = 0; key < kKeys; key += 8) {
        const auto weight = [&](int half, int next) {
          return __float_as_uint(weights[0].at(half, key + next));
        };
        const std::uint32_t a[] = {weight(0, 0), weight(1, 0), weight(0, 1), weight(1, 1)};
#pragma unroll
        for (int channel = 0; channel < kSlice; channel += 8) {
          const std::uint32_t* b = values + key * kPitch / 4 + first + channel;
          multiply(sums.block(channel), sums.block(channel), a, b[0], b[kPitch / 4]);
        }
      }
      sums.for_each(
          [&](float sum, int half, int column) { output[0].at(half, first + column) += sum; });
    }
  }

 private:
  __device__ static std::uint32_t rest(std::uint32_t whole) {
    constexpr std::uint32_t kRead = 0xffffe000;
    return __float_as_uint(__uint_as_float(whole) - __uint_as_float(whole & kRead));
  }

  __device__ static void multiply(float* large, float* small, const std::uint32_t (&a)[4],
                                  std::uint32_t b0, std::uint32_t b1) {
    const std::uint32_t rests[] = {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])};
    mma_tf32(small, rests, b0, b1);
    mma_tf32(small, a, rest(b0), rest(b1));
    mma_tf32(large, a, b0, b1);
  }
};

}  // namespace regard::cuda
