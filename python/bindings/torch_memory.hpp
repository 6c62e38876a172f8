// New tensors from PyTorch's allocator.
#pragma once

#include "arrays.hpp"

namespace regard::python {

/// A row-major tensor of `shape`'s shape on `like`'s device. `dtype` is a `torch.dtype`.
nb::object empty_tensor(const Array& like, const TensorView& shape, nb::handle dtype);

/// For a new row-major tensor. The C library maps a large one afresh each time, and faulting it in
/// by small pages can take a quarter of a call. NumPy asks the same for its own arrays.
void prefer_huge_pages(const TensorView& tensor);

}  // namespace regard::python
