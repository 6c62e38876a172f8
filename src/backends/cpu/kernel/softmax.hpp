// The online softmax: a row keeps its largest score so far, and sums that are relative to it.
#pragma once

#include "backends/cpu/kernel/vectors.hpp"

namespace regard::cpu::REGARD_ISA {

/// The largest score of a row that has seen no key. Being finite, it can be subtracted from -inf.
inline constexpr float kNoScore = std::numeric_limits<float>::lowest();

/// Coefficients run from the highest power down.
template <int kTerms>
[[gnu::always_inline]] inline Floats polynomial(Floats x, const float (&coefficients)[kTerms]) {
  Floats sum = splat(coefficients[0]);
  REGARD_UNROLL
  for (int i = 1; i < kTerms; ++i) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

/// e^x for x <= 0, exactly 1 at 0. NaN stays NaN.
[[gnu::always_inline]] inline Floats exponential(Floats x) {
  // Lower weights become 0, which keeps slow subnormal numbers out of the products.
  constexpr float kLeast = -70;
  // Adding it rounds to an integer, and leaves that integer as a biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  // A minimax fit of 2^f on [-1/2, 1/2], with a relative error under 1e-7.
  static constexpr float kPowerOfTwo[] = {1.32647274e-3F, 9.67151297e-3F, 5.55073375e-2F,
                                          0.240222421F,   0.693146978F,   1};

  const Floats log2_e = splat(std::numbers::log2e_v<float>);
  const Floats rounded = multiply_add(x, log2_e, splat(kRounder));
  const Floats fraction = multiply_add(x, log2_e, kRounder - rounded);
  const auto whole = bits_as<Floats>(bits_as<Words>(rounded) << 23);
  return x < kLeast ? Floats{} : polynomial(fraction, kPowerOfTwo) * whole;
}

inline float exponential(float x) { return exponential(splat(x))[0]; }

/// cap × tanh(score / cap), in whole vectors.
inline void soften(float* scores, int count, float cap) {
  // tanh(x) / x as a series in x², for small x, where the quotient below would cancel.
  constexpr float kSeriesLimit = 0.5F;
  static constexpr float kSeries[] = {
      21844.0F / 6081075, -1382.0F / 155925, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
  const float inverse = 1 / cap;
  for (int i = 0; i < count; i += kLanes) {
    const Floats score = load(scores + i);
    const Floats x = magnitude(score * inverse);
    const Floats decay = exponential(-2 * x);
    const Floats far = (1 - decay) / (1 + decay) * (score < 0 ? splat(-cap) : splat(cap));
    store(scores + i, x < kSeriesLimit ? score * polynomial(x * x, kSeries) : far);
  }
}

/// Turns `scores[key][row]`, a row to a lane, into weights. `largest` and `weight` are the rows'
/// running figures; `rescale` receives the factor for their earlier sums of values.
template <int kWidth>
void weigh_columns(float* scores, int keys, float* largest, float* weight,
                   Floats (&rescale)[kWidth]) {
  Floats top[kWidth];
  Floats sum[kWidth];
  REGARD_UNROLL
  for (int w = 0; w < kWidth; ++w) {
    top[w] = load(largest + w * kLanes);
    sum[w] = Floats{};
  }
  const float* const end = scores + keys * kWidth * kLanes;
  for (const float* key = scores; key != end; key += kWidth * kLanes) {
    REGARD_UNROLL
    for (int w = 0; w < kWidth; ++w) top[w] = larger(load(key + w * kLanes), top[w]);
  }
  for (float* key = scores; key != end; key += kWidth * kLanes) {
    REGARD_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      const Floats weights = exponential(load(key + w * kLanes) - top[w]);
      store(key + w * kLanes, weights);
      sum[w] += weights;
    }
  }
  REGARD_UNROLL
  for (int w = 0; w < kWidth; ++w) {
    rescale[w] = exponential(load(largest + w * kLanes) - top[w]);
    store(largest + w * kLanes, top[w]);
    store(weight + w * kLanes, multiply_add(load(weight + w * kLanes), rescale[w], sum[w]));
  }
}

/// The same for one row, a key to a lane. Returns the factor.
inline float weigh_row(float* scores, int keys, Sums sums) {
  Floats tops = splat(sums.largest());
  for (int i = 0; i < keys; i += kLanes) tops = larger(load(scores + i), tops);
  const float top = largest_lane(tops);
  Floats sum{};
  for (int i = 0; i < keys; i += kLanes) {
    const Floats weights = exponential(load(scores + i) - top);
    store(scores + i, weights);
    sum += weights;
  }
  const float rescale = exponential(sums.largest() - top);
  sums.largest() = top;
  sums.weight() = sums.weight() * rescale + sum_of_lanes(sum);
  return rescale;
}

/// Adds one row's sums over other keys. Sums over no keys change nothing, on either side.
inline void fold(Sums into, Sums other, int size) {
  const float top = std::max(into.largest(), other.largest());
  const float own = exponential(into.largest() - top);
  const float theirs = exponential(other.largest() - top);
  for (int i = 0; i < size; i += kLanes) {
    store(into.data + i, load(into.data + i) * own + load(other.data + i) * theirs);
  }
  into.largest() = top;
  into.weight() = into.weight() * own + other.weight() * theirs;
}

}  // namespace regard::cpu::REGARD_ISA
