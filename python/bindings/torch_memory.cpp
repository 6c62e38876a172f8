#include "torch_memory.hpp"

#include <sys/mman.h>

#include <cstdint>

#include "regard/limits.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

bool is_current_gpu(Device device) {
  static constinit Imported current_gpu(kTorchModule, "current_gpu");
  return device.type == DeviceType::cuda && nb::cast<int>(current_gpu()) == device.index;
}

/// The allocator that compiled graphs call, or None where `new_empty` would do something more:
/// keep a subclass, change the device, or fill the tensor for determinism.
nb::handle direct_allocator(const Array& like) {
  static constinit Imported plain_tensor(kTorchModule, "Tensor");
  static constinit Imported is_deterministic(kTorchModule, "is_deterministic");
  static constinit Imported on_host(kTorchModule, "empty_on_host");
  static constinit Imported on_current_gpu(kTorchModule, "empty_on_current_gpu");
  if (!like.object.type().is(*plain_tensor) || !is_deterministic().is(Py_False)) return Py_None;
  const Device device = like.view.device;
  if (device.type == DeviceType::cpu) return *on_host;
  return is_current_gpu(device) ? *on_current_gpu : nb::handle(Py_None);
}

}  // namespace

nb::object empty_tensor(const Array& like, const TensorView& shape, nb::handle dtype) {
  const nb::object sizes = to_tuple(shape.shape, shape.rank);
  // The shape has not been checked yet, and the strides of any other might overflow.
  if (const std::int64_t elements = shape.elements(); elements > 0 && elements <= kMaxElements) {
    if (const nb::handle allocate = direct_allocator(like); !allocate.is_none()) {
      return allocate(sizes, to_tuple(shape.contiguous_at(nullptr).strides, shape.rank), dtype);
    }
  }
  static constinit Imported empty(kTorchModule, "empty");
  return empty(like.object, sizes, dtype);
}

Scratch gpu_scratch(const Array& like, std::size_t bytes, Stream stream) {
  static constinit Imported allocate(kTorchModule, "allocate_on_current_gpu");
  static constinit Imported release(kTorchModule, "release_on_gpu");
  // Making and reading a tensor takes several times as long as the allocation itself.
  if (!(*allocate).is_none() && !(*release).is_none() && is_current_gpu(like.view.device)) {
    void* data = PyLong_AsVoidPtr(allocate(bytes, reinterpret_cast<std::uintptr_t>(stream)).ptr());
    const auto give_back = [](void* held) noexcept {
      const nb::error_scope pending;
      const nb::object address = nb::steal(PyLong_FromVoidPtr(held));
      if (address.is_valid())
        Py_XDECREF(PyObject_CallFunctionObjArgs((*release).ptr(), address.ptr(), nullptr));
      PyErr_Clear();
    };
    return {data, nb::capsule(data, give_back)};
  }
  static constinit Imported uint8("torch", "uint8");
  const nb::object tensor =
      empty_tensor(like, {.rank = 1, .shape = {static_cast<std::int64_t>(bytes)}}, *uint8);
  return {import_array("workspace", tensor, Access::scratch).view.data, tensor};
}

Scratch gpu_bytes(Device device, std::size_t bytes) {
  static constinit Imported allocate(kTorchModule, "bytes_on_gpu");
  const nb::object tensor = allocate(device.index, bytes);
  return {import_array("the schedule", tensor, Access::scratch).view.data, tensor};
}

Stream current_stream(Device device) {
  static constinit Imported of_gpu(kTorchModule, "current_stream");
  return PyLong_AsVoidPtr(of_gpu(device.index).ptr());
}

void prefer_huge_pages(const TensorView& tensor) {
  constexpr std::int64_t kHugePage = 2 << 20;
  constexpr std::int64_t kLeastBytes = 32 << 20;  // glibc reuses the memory of smaller blocks.
  if (tensor.device.type != DeviceType::cpu) return;
  const std::int64_t bytes = tensor.elements() * size_of(tensor.dtype);
  if (bytes < kLeastBytes) return;
  const auto skipped =
      static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(tensor.data) % kHugePage);
  // Only advice: where it is refused, the pages stay small.
  madvise(tensor.at(0) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace regard::python
