// Starting a compiled kernel from the host.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/hopper/tile_shape.hpp"
#include "regard/backend.hpp"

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

/// A plan that runs `kernel`. Throws `Declined` for a batch beyond its 32-bit counts.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel);

}  // namespace regard::hopper
