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

/// Rounds toward zero, which keeps a finite number finite.
__device__ inline float saturated(double x) { return __double2float_rz(x); }

/// Rounds two numbers to `Element` and packs them, the first in the low half.
template <class Element>
__device__ std::uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    return std::bit_cast<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return std::bit_cast<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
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

/// Has values computed by this point, where the compiler would put it off until their use.
__device__ inline void compute_now(float2& values) {
  asm volatile("" : "+f"(values.x), "+f"(values.y));
}

template <class T>
__device__ void compute_now(T*& address) {
  asm volatile("" : "+l"(address));
}

}  // namespace regard::gpu
