// Starting the compiled kernels from the host.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/cuda/tiles.hpp"
#include "regard/backend.hpp"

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

/// A plan that runs `kernel`, or the plain one on a run whose rows are not aligned.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel);

}  // namespace regard::cuda
