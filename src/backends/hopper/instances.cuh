// One kernel for each of `kTiles`. Each dtype includes this in a file of its own, to build in
// parallel.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "backends/hopper/kernel.cuh"
#include "backends/hopper/tiles.hpp"

namespace regard::hopper {

template <std::size_t kIndex>
struct ListedTile {
  static constexpr TileShape kShape = kTiles[kIndex].shape;
};

template <class Element, std::size_t... kIndices>
Kernel listed_kernel(std::size_t tile, std::index_sequence<kIndices...> /*all*/) {
  return std::array{make_kernel<Element, ListedTile<kIndices>>()...}.at(tile);
}

}  // namespace regard::hopper
