// The compiled kernels, as the host sees them.
#pragma once

#include <cstddef>

#include "backends/cuda/tiles.hpp"

namespace regard::cuda {

struct Kernel {
  const void* function;
  TileShape shape;
  int shared_bytes;
};

/// `tile` indexes `kTiles`.
Kernel float16_kernel(std::size_t tile);
Kernel bfloat16_kernel(std::size_t tile);
Kernel plain_kernel();

}  // namespace regard::cuda
