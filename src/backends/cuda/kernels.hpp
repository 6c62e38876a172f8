// The compiled kernels, as the host finds them.
#pragma once

#include <cstddef>

#include "gpu/host/runtime.hpp"

namespace regard::cuda {

struct MaskedKernel : gpu::Kernel {
  std::size_t mask_bytes;  // The end of its shared memory, which only a `mask` needs.
};

/// For the tile at that place in `kShapes`.
template <class Element>
MaskedKernel listed_kernel(std::size_t index);

/// For `kFloatShape`.
MaskedKernel float_kernel();

}  // namespace regard::cuda
