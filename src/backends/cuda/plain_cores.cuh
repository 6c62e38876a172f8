// The loads, products and stores of a tile in float32, for any dtype, strides and head size.
// Accumulators have the tensor cores' layout, so masks, softmax and epilogue are shared with them.
#pragma once

#include <cstddef>

#include "backends/cuda/keys.cuh"
#include "backends/cuda/params.cuh"

namespace regard::cuda {

class PlainCores {
 public:
  using Element = float;
  static constexpr TileShape kShape = kPlainTile;
  static constexpr int kMostSharedBytes = 64 * 1024;  // SM 7.5.
  static constexpr bool kVectorRows = false;

  /// Queries and keys pass through shared memory this many channels at a time.
  static constexpr int kDepth = 64;
  /// Puts neighbouring rows in different banks.
  static constexpr int kSkew = 4;

  struct alignas(16) Shared {
    float queries[kShape.rows()][kDepth + kSkew];
    float keys[kShape.keys][kDepth + kSkew];
    float values[kShape.keys][kShape.value_size];
    float weights[kShape.rows()][kShape.keys + kSkew];
  };

  __device__ PlainCores(const Params& params, const Work& work, Shared& shared, int warp)
      : params_(params),
        work_(work),
        shared_(shared),
        warp_(warp),
        query_(query_row(params, work, warp * kStripRows + lane_index())) {}

  __device__ void score(float (&scores)[1][kShape.keys / 2], int column, bool active) {
    const KeyPlace place =
        locate_key<true>(params_, work_, column + warp_ * kWarpKeys + lane_index() % kWarpKeys);
    const std::byte* key = params_.pages.row(place, params_.k, work_.k);
#pragma unroll
    for (float& score : scores[0]) score = 0;
    for (int first = 0; first < params_.head_size; first += kDepth) {
      __syncthreads();
      if (first == 0) {
        copy_rows<kWarpKeys, kShape.value_size>(&shared_.values[warp_ * kWarpKeys], params_.v,
                                                params_.pages.row(place, params_.v, work_.v), 0,
                                                params_.value_size - work_.first_channel);
      }
      if (active && (params_.head_size > kDepth || column == work_.columns.begin)) {
        copy_rows<kStripRows, kDepth>(&shared_.queries[warp_ * kStripRows], params_.q, query_,
                                      first, params_.head_size);
      }
      copy_rows<kWarpKeys, kDepth>(&shared_.keys[warp_ * kWarpKeys], params_.k, key, first,
                                   params_.head_size);
      __syncthreads();
      if (active) multiply_keys(scores[0], min(params_.head_size - first, kDepth));
    }
  }

  __device__ void mix(float (&output)[1][kShape.value_size / 2],
                      const float (&weights)[1][kShape.keys / 2]) const {
#pragma unroll
    for (int i = 0; i < kShape.keys / 2; ++i) {
      shared_.weights[lane_row(i)][lane_column(i)] = weights[0][i];
    }
    __syncwarp();
    constexpr int kGroup = 16;  // Accumulator elements, or 32 channels.
#pragma unroll
    for (int first = 0; first < kShape.value_size / 2; first += kGroup) {
      if (work_.first_channel + 2 * first >= params_.value_size) break;
      // Summing each tile apart keeps the error small over very long sequences.
      float sums[kGroup] = {};
#pragma unroll 4
      for (int key = 0; key < kShape.keys; ++key) {
#pragma unroll
        for (int i = 0; i < kGroup; i += 2) {
          const float weight = shared_.weights[lane_row(i)][key];
          const auto value =
              reinterpret_cast<const float2&>(shared_.values[key][lane_column(first + i)]);
          sums[i] += weight * value.x;
          sums[i + 1] += weight * value.y;
        }
      }
#pragma unroll
      for (int i = 0; i < kGroup; ++i) output[0][first + i] += sums[i];
    }
  }

  __device__ void drain() const {}

  /// By way of the warp's weights, so that one loop serves every dtype.
  __device__ void store(const float (&output)[1][kShape.value_size / 2]) const {
    const Row own = work_.row(params_, warp_ * kStripRows + lane_index());
    std::byte* to = own.real
                        ? params_.out.at(work_.sequence, work_.queries.start + own.query, own.head)
                        : nullptr;
    static_assert(kShape.keys == kWarpSize);
#pragma unroll
    for (int first = 0; first < kShape.value_size; first += kWarpSize) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWarpSize / 2; ++i) {
        shared_.weights[lane_row(i)][lane_column(i)] = output[0][first / 2 + i];
      }
      __syncwarp();
      const int channel = work_.first_channel + first + lane_index();
#pragma unroll 1
      for (int row = 0; row < kStripRows; ++row) {
        std::byte* address = from_lane(to, row);
        if (address != nullptr && channel < params_.value_size) {
          params_.out.store(address + channel * params_.out.strides[3],
                            shared_.weights[warp_ * kStripRows + row][lane_index()]);
        }
      }
    }
  }

 private:
  static constexpr int kWarpKeys = kShape.keys / kShape.warps;

  __device__ int lane_row(int element) const {
    return warp_ * kStripRows + lane_index() / 4 + 8 * (element / 2 % 2);
  }

  __device__ static int lane_column(int element) {
    return gpu::column(element) + 2 * (lane_index() % 4);
  }

  /// Lane r holds the address of row r. Null rows, and channels from `size` on, become zeros.
  template <int kRows, int kChannels, int kPitch>
  __device__ static void copy_rows(float (*to)[kPitch], const Array& array, const std::byte* own,
                                   int first, int size) {
    const auto copy = [&](auto read) {
#pragma unroll 4
      for (int row = 0; row < kRows; ++row) {
        const std::byte* address = from_lane(own, row);
#pragma unroll
        for (int base = 0; base < kChannels; base += kWarpSize) {
          const int channel = first + base + lane_index();
          to[row][base + lane_index()] =
              address != nullptr && channel < size ? read(address + channel * array.strides[3]) : 0;
        }
      }
    };
    // With no branch on the dtype between them, float32 loads overlap.
    if (array.dtype == DType::float32) {
      copy([](const std::byte* element) { return __ldg(reinterpret_cast<const float*>(element)); });
    } else {
      copy([&](const std::byte* element) { return array.real(element); });
    }
  }

  __device__ void multiply_keys(float (&scores)[kShape.keys / 2], int channels) const {
#pragma unroll 2
    for (int channel = 0; channel < channels; channel += 4) {
#pragma unroll
      for (int i = 0; i < kShape.keys / 2; ++i) {
        const auto q = reinterpret_cast<const float4&>(shared_.queries[lane_row(i)][channel]);
        const auto k = reinterpret_cast<const float4&>(shared_.keys[lane_column(i)][channel]);
        scores[i] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, scores[i]))));
      }
    }
  }

  const Params& params_;
  const Work& work_;
  Shared& shared_;
  int warp_;
  const std::byte* query_;
};

}  // namespace regard::cuda
