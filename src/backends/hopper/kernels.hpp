// The compiled kernels, as the host sees them.
#pragma once

#include <cstddef>

#include "backends/hopper/tile_shape.hpp"

namespace regard::hopper {

struct Kernel {
  const void* function;
  TileShape shape;
  int threads;
  int shared_bytes;
};

/// `tile` indexes `kTiles`.
Kernel float16_kernel(std::size_t tile);
Kernel bfloat16_kernel(std::size_t tile);

}  // namespace regard::hopper
