// Arithmetic, and conversions to the 16-bit types that the tensor cores take.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <bit>
#include <cstdint>
#include <type_traits>

namespace regard::gpu {

__device__ inline float exp2_approx(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// PTX promises a relative error of 2^-11. On SM 9.0 it is about 1e-5.
__device__ inline float tanh_approx(float x) {
  float y = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// score × factor + term, but a term of -inf stands whatever the score. Written as a selection, it
/// would make ptxas keep a second set of registers for a tile's scores.
__device__ inline float masked(float score, float factor, float term) {
  asm("{.reg .pred hides; setp.eq.f32 hides, %2, 0fff800000;\n"
      "@hides mov.f32 %0, %2; @!hides fma.rn.f32 %0, %0, %1, %2;}"
      : "+f"(score)
      : "f"(factor), "f"(term));
  return score;
}

/// Lets a term of -inf stand, whatever the score was. In place, for the same reason.
__device__ inline void zero_if_hidden(float& score, float term) {
  asm("{.reg .pred hides; setp.eq.f32 hides, %1, 0fff800000; @hides mov.f32 %0, 0f00000000;}"
      : "+f"(score)
      : "f"(term));
}

/// A double is rounded toward zero, which keeps a finite number finite.
template <class T>
__device__ float to_float(T x) {
  return std::is_same_v<T, double> ? __double2float_rz(double(x)) : static_cast<float>(x);
}

/// Rounds two numbers to `Element` and packs them, the first in the low half.
template <class Element>
__device__ std::uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    return std::bit_cast<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return std::bit_cast<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

template <class Element>
__device__ float2 unpack(std::uint32_t pair) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(std::bit_cast<__half2_raw>(pair));
  } else {
    return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xffff0000U)};
  }
}

/// Of each half of two packed pairs, unless it is NaN.
template <class Element>
__device__ std::uint32_t lesser(std::uint32_t a, std::uint32_t b) {
  if constexpr (std::is_same_v<Element, __half>) {
    asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

/// Eight fp8 elements. Every fp8 number is exact in both 16-bit types.
template <class Element>
__device__ uint4 widen(uint2 bytes, __nv_fp8_interpretation_t format) {
  const auto pair = [format](std::uint32_t two) {
    const __half2_raw halves =
        __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(two), format);
    if constexpr (std::is_same_v<Element, __half>) {
      return std::bit_cast<std::uint32_t>(halves);
    } else {
      const float2 wide = __half22float2(halves);
      return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
    }
  };
  return {pair(bytes.x), pair(bytes.x >> 16U), pair(bytes.y), pair(bytes.y >> 16U)};
}

/// Division by a number that the host knows, as one multiplication.
struct Divisor {
  int value = 1;
  std::uint32_t multiplier = 1;
  int shift = 0;

  /// The multiplier is 2^shift / value, rounded up; its error is too small to show below 2^31.
  static Divisor of(int value) {
    const int shift = 31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value) - 1));
    return {value, static_cast<std::uint32_t>(((std::uint64_t{1} << shift) + value - 1) / value),
            shift};
  }

  /// For a `dividend` that is not negative.
  __device__ int divide(int dividend) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(dividend)} * multiplier >>
                            shift);
  }
};

/// Has values computed by this point, where the compiler would put it off until their use.
__device__ inline void compute_now(float2& values) {
  asm volatile("" : "+f"(values.x), "+f"(values.y));
}

template <class T>
__device__ void compute_now(T*& address) {
  asm volatile("" : "+l"(address));
}

}  // namespace regard::gpu
