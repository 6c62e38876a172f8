// New tensors from PyTorch's allocator.
#pragma once

#include "arrays.hpp"

namespace regard::python {

/// A row-major tensor of `shape`'s shape on `like`'s device. `dtype` is a `torch.dtype`.
nb::object empty_tensor(const Array& like, const TensorView& shape, nb::handle dtype);

}  // namespace regard::python
