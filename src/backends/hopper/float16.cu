#include "backends/hopper/instances.cuh"

namespace regard::hopper {

Kernel float16_kernel(std::size_t tile) {
  return listed_kernel<__half>(tile, std::make_index_sequence<kTiles.size()>{});
}

}  // namespace regard::hopper
