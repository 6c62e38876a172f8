// One kernel for each of `kShapes`. Each dtype includes this in a file of its own, to build in
// parallel.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tensor_cores.cuh"

namespace regard::cuda {

template <class Element, std::size_t kIndex>
struct Listed {
  using Cores = TensorCores<Element, kShapes[kIndex]>;
};

template <class Element>
Kernel listed_kernel(std::size_t index) {
  return [index]<std::size_t... kAll>(std::index_sequence<kAll...>) {
    return std::array{make_kernel<Listed<Element, kAll>>()...}.at(index);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace regard::cuda
