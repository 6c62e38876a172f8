#include "backends/hopper/instances.cuh"

namespace regard::hopper {

Kernel bfloat16_kernel(std::size_t tile) {
  return listed_kernel<__nv_bfloat16>(tile, std::make_index_sequence<kTiles.size()>{});
}

}  // namespace regard::hopper
