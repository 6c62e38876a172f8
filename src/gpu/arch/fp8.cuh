// fp8 keys and values, as the tensor cores take them.
#pragma once

#include <cuda_fp8.h>

#include <bit>
#include <cstdint>
#include <type_traits>

#include "gpu/arch/ptx.cuh"

namespace regard::gpu {

/// Eight elements. Every fp8 number is exact in both 16-bit types.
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

}  // namespace regard::gpu
