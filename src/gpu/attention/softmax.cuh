// The online softmax, in base 2.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "gpu/attention/partials.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::gpu {

/// A weight is 2^((score − max) × scale), where `scale` is positive and includes log2(e).
///
/// Any `max` gives the same softmax, provided that no weight overflows and the largest is not
/// small. So it is the maximum of a row's first tile, and later tiles are not searched for theirs:
/// their sums, which are needed anyway, show when a weight has grown too large, and only then is
/// the tile searched and done again.
template <class Element, int kKeys>
class OnlineSoftmax {
  static constexpr bool kHalf = std::is_same_v<Element, __half>;

 public:
  using Scores = Fragment<kKeys>;
  using Weights = Operand<Element, kKeys>;

  /// float16 has no numbers under 2^-24, yet beside a sink many such weights can make the result.
  /// So its weights are 2^8 times as large, and `kUnit` times an output takes that out again.
  static constexpr int kBias = kHalf ? 8 : 0;
  static constexpr float kUnit = 1.F / (1 << kBias);

  /// Of a lane's two rows.
  struct alignas(16) State {
    float max[2];  // Finite even before any key is seen, so that -inf minus it is not NaN.
    float sum[2];  // Of this lane's columns.
  };

  /// Starts new rows with no tile.
  __device__ void reset() {
    state_ = {{-FLT_MAX, -FLT_MAX}, {0, 0}};
    settle(false);
  }

  /// Starts new rows.
  __device__ void first_tile(Scores& scores, float scale, Weights& weights) {
    for_each_half([&](int half) { state_.max[half] = fmaxf(scores.row_max(half), -FLT_MAX); });
    weigh_searched(scores, scale, weights, state_.sum);
  }

  /// If not, the next tile will have to be searched.
  __device__ bool settled() const { return largest_sum_ > 0; }

  /// `search` skips the hopeful first try. Without `has_output`, `output` is left alone.
  template <class Output>
  __device__ void next_tile(Scores& scores, float scale, Weights& weights, Output& output,
                            bool search = false, bool has_output = true) {
    float sums[2] = {};
    if (!search) weigh_all(scores, scale, {offset(0, scale), offset(1, scale)}, weights, sums);
    if (__builtin_expect(search || !stays_settled(sums), 0)) {
      raise({fmaxf(scores.row_max(0), state_.max[0]), fmaxf(scores.row_max(1), state_.max[1])},
            scale, output, has_output);
      weigh_searched(scores, scale, weights, sums);
    }
    add(sums);
  }

  /// The hopeful try alone, on the first `kHalves`, for `weights` that a product is still reading:
  /// the first `kEarly` pairs wait in spare registers until `free_weights` has returned. If false,
  /// the tile must be done again.
  template <int kEarly, int kHalves, class Free>
  __device__ bool try_tile(const Scores& scores, float scale, Weights& weights, Free free_weights) {
    constexpr int kPairs = kKeys / 8 * kHalves;
    const float offsets[2] = {offset(0, scale), offset(1, scale)};
    float sums[2] = {};
    const auto weigh_pair = [&](int n) {
      return weigh(scores, n % kHalves, n / kHalves * 8, scale, offsets, sums);
    };
    float2 early[kEarly];
#pragma unroll
    for (int n = 0; n < min(kEarly, kPairs); ++n) compute_now(early[n] = weigh_pair(n));
    free_weights();
#pragma unroll
    for (int n = 0; n < kPairs; ++n)
      weights.set(n % kHalves, n / kHalves * 8, n < kEarly ? early[n] : weigh_pair(n));
    const bool done = stays_settled(sums);
    if (done) add(sums);
    settle(done);
    return done;
  }

  __device__ const State& state() const { return state_; }

  /// Takes over the state of a warp that made these rows' weights for other channels.
  template <class Output>
  __device__ void follow(const State& leader, float scale, Output& output) {
    if (__any_sync(kWholeWarp, leader.max[0] != state_.max[0] || leader.max[1] != state_.max[1]))
      raise(leader.max, scale, output, true);
    state_ = leader;
  }

  /// Called by the whole warp. The total is 0 if the row saw no key.
  __device__ RowSum sum(int half) const {
    return {state_.max[half],
            kUnit * row_reduce(state_.sum[half], [](float a, float b) { return a + b; })};
  }

 private:
  /// Under float16's largest number; bfloat16 has more room, but the output's sums need some too.
  static constexpr float kLargestSum = kHalf ? 65000 : 0x1p24F;

  /// Subtracting `max × scale` inside one fused operation leaves that product's rounding error in
  /// the exponent, where it grows with the product. From here on, `max` is subtracted first.
  static constexpr float kLargestOffset = 0x1p12F;

  __device__ float offset(int half, float scale) const {
    return kHalf ? fmaf(state_.max[half], scale, -kBias) : state_.max[half] * scale;
  }

  __device__ void settle(bool settled) { largest_sum_ = settled ? kLargestSum : -1; }

  __device__ bool stays_settled(const float (&sums)[2]) const {
    return __all_sync(kWholeWarp, sums[0] + sums[1] <= largest_sum_);
  }

  __device__ void add(const float (&sums)[2]) {
    for_each_half([&](int half) { state_.sum[half] += sums[half]; });
  }

  template <class Output>
  __device__ void raise(const float (&max)[2], float scale, Output& output, bool has_output) {
    float shrink[2];
    for_each_half([&](int half) {
      shrink[half] = exp2_approx((state_.max[half] - max[half]) * scale);
      state_.max[half] = max[half];
      state_.sum[half] *= shrink[half];
    });
    if (has_output) output.scale_rows(shrink);
  }

  /// For scores that are at most `max`.
  __device__ void weigh_searched(Scores& scores, float scale, Weights& weights, float (&sums)[2]) {
    float offsets[2] = {offset(0, scale), offset(1, scale)};
    const bool small =
        __all_sync(kWholeWarp, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) < kLargestOffset);
    settle(small);
    if (__builtin_expect(!small, 0)) {
      scores.for_each([&](float& score, int half, int /*column*/) { score -= state_.max[half]; });
      offsets[0] = offsets[1] = -kBias;
    }
    weigh_all(scores, scale, offsets, weights, sums);
  }

  /// The weights of two neighbouring scores. Each row's first pair starts its sum.
  __device__ static float2 weigh(const Scores& scores, int half, int column, float scale,
                                 const float (&offsets)[2], float (&sums)[2]) {
    const float low = exp2_approx(fmaf(scores.at(half, column), scale, -offsets[half]));
    const float high = exp2_approx(fmaf(scores.at(half, column + 1), scale, -offsets[half]));
    sums[half] = column == 0 ? low + high : sums[half] + low + high;
    return {low, high};
  }

  __device__ static void weigh_all(const Scores& scores, float scale, const float (&offsets)[2],
                                   Weights& weights, float (&sums)[2]) {
#pragma unroll
    for (int column = 0; column < kKeys; column += 8) {
      for_each_half([&](int half) {
        weights.set(half, column, weigh(scores, half, column, scale, offsets, sums));
      });
    }
  }

  State state_;
  float largest_sum_;  // That the hopeful try may reach; negative if it cannot succeed.
};

}  // namespace regard::gpu
