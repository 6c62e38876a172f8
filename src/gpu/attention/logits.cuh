// The options that change a row's logits: the soft cap, and the sink.
#pragma once

#include <cmath>

#include "gpu/arch/ptx.cuh"
#include "gpu/attention/array.cuh"
#include "gpu/attention/scale.hpp"

namespace regard::gpu {

/// Within this of 0, `tanh_near_zero` is exact in float32.
inline constexpr float kNearZero = 0.25F;

__device__ inline float tanh_near_zero(float x) {
  const float square = x * x;
  return x + x * square *
                 (-1.F / 3 + square * (2.F / 15 + square * (-17.F / 315 + square * (62.F / 2835))));
}

/// Accurate near 0 too, where 1 - 2 / (e^2x + 1) cancels and a large cap would magnify the loss.
__device__ inline float capped_tanh(float x) {
  const float series = tanh_near_zero(x);
  const float far = 1 - __fdividef(2, exp2_approx(2 * kLog2E * x) + 1);
  return fabsf(x) < kNearZero ? series : far;
}

/// Adds a head's sink, if there is one, to a row's log-sum-exp. Returns the keys' share of the sum.
__device__ inline float add_sink(const Array& sinks, int head, float& lse) {
  if (!sinks) return 1;
  const float sink = sinks.real(sinks.at(head));
  if (sink == -INFINITY) return 1;
  const float share = __fdividef(1, 1 + __expf(sink - lse));
  lse = (lse < sink ? sink : lse) + __logf(1 + __expf(-fabsf(lse - sink)));
  return share;
}

}  // namespace regard::gpu
