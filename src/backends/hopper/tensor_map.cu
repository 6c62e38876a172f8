#include "backends/hopper/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <cstddef>

#include "gpu/host/runtime.hpp"

namespace regard::hopper {
namespace {

// The engine's stray accesses stay within 128 KB of the base.
alignas(1024) __device__ std::byte anchor_bytes[256 * 1024];

CUtensorMapSwizzle swizzle_of(Box box) {
  if (!box.swizzled) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (box.channels == 16) return CU_TENSOR_MAP_SWIZZLE_32B;
  return box.channels == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

void* find_anchor() {
  void* address = nullptr;
  gpu::check_cuda(cudaGetSymbolAddress(&address, anchor_bytes), "cudaGetSymbolAddress");
  return address;
}

CUtensorMap make_tensor_map(void* anchor, int channels, std::int64_t row_stride, Box box) {
  constexpr cuuint64_t kOne = 1;
  const std::array<cuuint64_t, 4> sizes{
      static_cast<cuuint64_t>(channels), static_cast<cuuint64_t>(box.rows),
      kOne << (kHighShift - kLowShift), kOne << (64 - kHighShift)};
  const std::array<cuuint64_t, 3> strides{static_cast<cuuint64_t>(row_stride), kOne << kLowShift,
                                          kOne << kHighShift};
  const std::array<cuuint32_t, 4> extents{static_cast<cuuint32_t>(box.channels),
                                          static_cast<cuuint32_t>(box.rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = REGARD_DRIVER(cuTensorMapEncodeTiled, 12000)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), anchor, sizes.data(), strides.data(),
      extents.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(box),
      box.long_reads ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail<Declined>("the driver refuses a tensor map for rows of ", channels, " channels, ",
                   row_stride, " bytes apart, with error ", status);
  }
  return map;
}

}  // namespace regard::hopper
