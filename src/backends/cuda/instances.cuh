// One kernel for each of `kTiles`. Each dtype includes this in a file of its own, to build in
// parallel.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tensor_cores.cuh"

namespace regard::cuda {

template <class Element, std::size_t kIndex>
struct ListedTile {
  using Cores = TensorCores<Element, kTiles[kIndex]>;
};

template <class Element, std::size_t... kIndices>
Kernel listed_kernel(std::size_t tile, std::index_sequence<kIndices...> /*all*/) {
  return std::array{make_kernel<ListedTile<Element, kIndices>>()...}.at(tile);
}

}  // namespace regard::cuda
