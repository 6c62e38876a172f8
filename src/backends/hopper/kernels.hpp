// The compiled kernels, as the host finds them by their tiles' places in `kShapes`.
#pragma once

#include <cstddef>

#include "backends/hopper/tiles.hpp"
#include "gpu/host/runtime.hpp"

namespace regard::hopper {

constexpr bool fits_shared_memory(TileShape shape, std::size_t bytes) {
  constexpr std::size_t kBytesPerSm = 228 * std::size_t{1024};
  constexpr std::size_t kReservedPerBlock = 1024;
  return shape.blocks_per_sm * (bytes + kReservedPerBlock) <= kBytesPerSm;
}

/// For all tiles but the direct ones.
template <class Element>
gpu::Kernel listed_kernel(std::size_t index);

gpu::Kernel listed_direct_kernel(DType dtype, std::size_t index);

}  // namespace regard::hopper
