// The loads and products of a tile in float32, for any dtype, strides and head size.
// Accumulators have the tensor cores' layout, so all else is shared with them.
#pragma once

#include <cstddef>

#include "backends/cuda/source.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::cuda {

class FloatCores {
 public:
  using Element = float;
  static constexpr TileShape kShape = kFloatShape;
  static constexpr Tile kTile = kShape.tile();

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

  __device__ FloatCores(const Job& job, const PlacedWork& work, Shared& shared, int warp)
      : job_(job),
        work_(work),
        shared_(shared),
        warp_(warp),
        query_(work.address<kTile>(job, job.q, warp * kFragmentRows + lane_index())) {}

  __device__ bool score(Fragment<kShape.keys> (&scores)[1], int first_key, int next_key,
                        bool has_rows) {
    const KeyPlace place =
        work_.locate<kTile>(job_, first_key + warp_ * kWarpKeys + lane_index() % kWarpKeys);
    const std::byte* key = job_.pages.row(place, job_.k, work_.k);
    scores[0] = {};
    for (int first = 0; first < job_.head_size; first += kDepth) {
      __syncthreads();
      if (first == 0) {
        copy_rows<kWarpKeys, kShape.value_size>(&shared_.values[warp_ * kWarpKeys], job_.v,
                                                job_.pages.row(place, job_.v, work_.v), 0,
                                                job_.value_size - work_.first_channel);
      }
      if (has_rows && (job_.head_size > kDepth || first_key == work_.first_key)) {
        copy_rows<kFragmentRows, kDepth>(&shared_.queries[warp_ * kFragmentRows], job_.q, query_,
                                         first, job_.head_size);
      }
      copy_rows<kWarpKeys, kDepth>(&shared_.keys[warp_ * kWarpKeys], job_.k, key, first,
                                   job_.head_size);
      __syncthreads();
      if (has_rows) multiply_keys(scores[0], min(job_.head_size - first, kDepth));
    }
    return next_key < work_.run.end;
  }

  __device__ void mix(Fragment<kShape.value_size> (&output)[1],
                      Fragment<kShape.keys> (&weights)[1]) const {
    weights[0].for_each([&](float weight, int half, int column) {
      shared_.weights[own_row(half)][lane_column() + column] = weight;
    });
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kShape.value_size; first += kWarpSize) {
      if (work_.first_channel + first >= job_.value_size) break;
      // Summing each tile apart keeps the error small over very long sequences.
      Fragment<kWarpSize> sums{};
#pragma unroll 4
      for (int key = 0; key < kShape.keys; ++key) {
        sums.for_each([&](float& sum, int half, int column) {
          const auto pair = reinterpret_cast<const float2&>(
              shared_.values[key][first + lane_column() + column - column % 2]);
          sum += shared_.weights[own_row(half)][key] * (column % 2 == 0 ? pair.x : pair.y);
        });
      }
      sums.for_each(
          [&](float sum, int half, int column) { output[0].at(half, first + column) += sum; });
    }
  }

 private:
  static constexpr int kWarpKeys = kShape.keys / kShape.warps;

  __device__ int own_row(int half) const { return warp_ * kFragmentRows + lane_row(half); }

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

  __device__ void multiply_keys(Fragment<kShape.keys>& scores, int channels) const {
#pragma unroll 2
    for (int channel = 0; channel < channels; channel += 4) {
      scores.for_each([&](float& score, int half, int column) {
        const auto q = reinterpret_cast<const float4&>(shared_.queries[own_row(half)][channel]);
        const auto k =
            reinterpret_cast<const float4&>(shared_.keys[lane_column() + column][channel]);
        score = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, score))));
      });
    }
  }

  const Job& job_;
  const PlacedWork& work_;
  Shared& shared_;
  int warp_;
  const std::byte* query_;
};

}  // namespace regard::cuda
