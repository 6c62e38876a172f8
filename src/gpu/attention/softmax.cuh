// The online softmax over tensor-core accumulators, in base 2.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "gpu/arch/ptx.cuh"

namespace regard::gpu {

/// The state of a lane's two rows; the four lanes of a quad share each row.
///
/// A weight is 2^(score × scale − offset). Any offset gives the same softmax, provided that no
/// weight overflows and the largest is not small. So the offset is the maximum of a row's first
/// tile, and later tiles are not searched for theirs: their sums, which are needed anyway, show
/// when a weight has grown too large, and only then is the offset raised and the tile done again.
template <class Element>
class OnlineSoftmax {
 public:
  /// A lane's share of a tile's weights: packed pairs for tensor cores, or plain floats.
  static constexpr int kPerRegister = std::is_same_v<Element, float> ? 1 : 2;
  using Register = std::conditional_t<kPerRegister == 1, float, std::uint32_t>;

  /// Starts new rows with no tile, for a caller that also zeroes its output.
  __device__ void reset() {
    offset_[0] = offset_[1] = -FLT_MAX;
    sum_[0] = sum_[1] = 0;
  }

  /// Starts new rows. `scale` is positive and includes log2(e).
  template <int kCount>
  __device__ void first_tile(const float (&scores)[kCount], float scale,
                             Register (&weights)[kCount / kPerRegister]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Finite even if the row is all masked, so that -inf minus it is not NaN.
      offset_[row] = fmaxf(row_max(scores, row) * scale, -FLT_MAX);
    }
    exponentiate(scores, scale, weights, sum_);
  }

  /// `expect_larger` skips the hopeful first try. Without `has_output`, `output` is left alone.
  template <int kCount, int kOutputs>
  __device__ void next_tile(const float (&scores)[kCount], float scale,
                            Register (&weights)[kCount / kPerRegister], float (&output)[kOutputs],
                            bool expect_larger = false, bool has_output = true) {
    float sums[2] = {};
    if (!expect_larger) exponentiate(scores, scale, weights, sums);
    const bool again = expect_larger || too_large(sums);
    if (__builtin_expect(again, 0)) {
      float shrink[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(row_max(scores, row) * scale, offset_[row]);
        shrink[row] = exp2_approx(offset_[row] - raised);
        offset_[row] = raised;
        sum_[row] *= shrink[row];
      }
      if (has_output) {
#pragma unroll
        for (int i = 0; i < kOutputs; ++i) output[i] *= shrink[i / 2 % 2];
      }
      exponentiate(scores, scale, weights, sums);
    }
    sum_[0] += sums[0];
    sum_[1] += sums[1];
  }

  /// The hopeful try alone, on the lane's first `kRows`, for `weights` that a product is still
  /// reading: the first `kEarly` pairs wait in spare registers until `free_weights` has returned.
  /// If false, the tile must be done again.
  template <int kEarly, int kRows, int kCount, class Free>
  __device__ bool try_tile(const float (&scores)[kCount], float scale,
                           std::uint32_t (&weights)[kCount / 2], Free free_weights) {
    constexpr int kStep = 2 / kRows;
    float sums[2] = {};
    float2 early[kEarly];
#pragma unroll
    for (int pair = 0; pair < min(kEarly * kStep, kCount / 2); pair += kStep) {
      float2& two = early[pair / kStep];
      two = weigh(scores, scale, pair, sums);
      asm volatile("" : "+f"(two.x), "+f"(two.y));
    }
    free_weights();
#pragma unroll
    for (int pair = 0; pair < kCount / 2; pair += kStep) {
      const float2 two =
          pair < kEarly * kStep ? early[pair / kStep] : weigh(scores, scale, pair, sums);
      weights[pair] = pack<Element>(two.x, two.y);
    }
    if (too_large(sums)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  /// Takes over the state of a warp that made these rows' weights for other channels.
  template <int kOutputs>
  __device__ void follow(const OnlineSoftmax& leader, float (&output)[kOutputs]) {
    if (__any_sync(kWholeWarp,
                   leader.offset_[0] != offset_[0] || leader.offset_[1] != offset_[1])) {
      const float shrink[2] = {exp2_approx(offset_[0] - leader.offset_[0]),
                               exp2_approx(offset_[1] - leader.offset_[1])};
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) output[i] *= shrink[i / 2 % 2];
    }
    *this = leader;
  }

  /// The sum of a row's weights; 0 if it saw no key. Called by the whole warp.
  __device__ float total(int row) const {
    const float pair = sum_[row] + __shfl_xor_sync(kWholeWarp, sum_[row], 1);
    return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
  }

  __device__ float log_sum_exp(int row, float total) const {
    return (offset_[row] + __log2f(total)) * std::numbers::ln2_v<float>;
  }

 private:
  /// Under float16's largest number; bfloat16 has more room, but the output's sums need some too.
  static constexpr float kLargestSum = std::is_same_v<Element, __half> ? 0x1p15F : 0x1p24F;

  __device__ static bool too_large(const float (&sums)[2]) {
    return __any_sync(kWholeWarp, !(sums[0] + sums[1] <= kLargestSum));
  }

  template <int kCount>
  __device__ static float row_max(const float (&scores)[kCount], int row) {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    float largest = fmaxf(even, odd);
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    return fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
  }

  /// The weights of two neighbouring scores. Each row's first pair starts its sum.
  template <int kCount>
  __device__ float2 weigh(const float (&scores)[kCount], float scale, int pair,
                          float (&sums)[2]) const {
    const int row = pair % 2;
    const float low = exp2_approx(fmaf(scores[2 * pair], scale, -offset_[row]));
    const float high = exp2_approx(fmaf(scores[2 * pair + 1], scale, -offset_[row]));
    sums[row] = pair < 2 ? low + high : sums[row] + low + high;
    return {low, high};
  }

  template <int kCount>
  __device__ void exponentiate(const float (&scores)[kCount], float scale,
                               Register (&weights)[kCount / kPerRegister], float (&sums)[2]) const {
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const auto [low, high] = weigh(scores, scale, pair, sums);
      if constexpr (kPerRegister == 1) {
        weights[2 * pair] = low;
        weights[2 * pair + 1] = high;
      } else {
        weights[pair] = pack<Element>(low, high);
      }
    }
  }

  float offset_[2];
  float sum_[2];  // Of this lane's columns.
};

}  // namespace regard::gpu
