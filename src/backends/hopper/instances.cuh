// One kernel for each of `kShapes`. Each dtype includes this in a file of its own, to build in
// parallel.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "backends/hopper/kernel.cuh"
#include "backends/hopper/tiles.hpp"

namespace regard::hopper {

template <std::size_t kIndex>
struct Listed {
  static constexpr TileShape kShape = kShapes[kIndex];
};

template <class Element>
Kernel listed_kernel(std::size_t index) {
  return [index]<std::size_t... kAll>(std::index_sequence<kAll...>) {
    return std::array{make_kernel<Element, Listed<kAll>>()...}.at(index);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace regard::hopper
