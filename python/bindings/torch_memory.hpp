// New memory from PyTorch's allocator, and the stream that it is for.
#pragma once

#include "arrays.hpp"

namespace regard::python {

/// A row-major tensor of `shape`'s shape on `like`'s device. `dtype` is a `torch.dtype`.
nb::object empty_tensor(const Array& like, const TensorView& shape, nb::handle dtype);

/// Bytes on `like`'s GPU, until the returned object goes. PyTorch reuses them only for later work
/// on the same stream.
struct Scratch {
  void* data;
  nb::object owner;
};
Scratch gpu_scratch(const Array& like, std::size_t bytes, Stream stream);

/// Likewise, on the current stream, for memory that outlives a call.
Scratch gpu_bytes(Device device, std::size_t bytes);

Stream current_stream(Device device);

/// For a new row-major tensor. The C library maps a large one afresh each time, and faulting it in
/// by small pages can take a quarter of a call. NumPy asks the same for its own arrays.
void prefer_huge_pages(const TensorView& tensor);

}  // namespace regard::python
