#include "arrays.hpp"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "core/arguments.hpp"
#include "core/text.hpp"
#include "dlpack.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

constexpr std::string_view kAnArray = "a NumPy array, a PyTorch tensor or a DLPack array";

bool writes(Access access) { return access == Access::write || access == Access::scratch; }

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

bool is_instance(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_numpy(nb::handle object) {
  static constinit Imported ndarray("numpy", "ndarray");
  return is_instance(object, *ndarray);
}

bool is_torch(nb::handle object) {
  static nb::handle tensor_type;
  if (!tensor_type.is_valid()) {
    const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!torch.is_valid() || !nb::hasattr(torch, "Tensor")) return false;
    tensor_type = nb::getattr(torch, "Tensor").release();
  }
  return is_instance(object, tensor_type);
}

[[noreturn]] void refuse_dtype(const Array& array) {
  const nb::object dtype = nb::getattr(array.object, "dtype", nb::str("of another kind"));
  fail<InvalidType>(array.name, " has dtype ", nb::str(dtype).c_str(), "; Regard takes ",
                    join(dlpack::kCodes, [](const auto& entry) { return entry.first; }),
                    ", in the machine's byte order");
}

[[noreturn]] void refuse_read_only(const Array& array) {
  fail(array.name, " is read-only, but Regard writes to it");
}

void set_shape(Array& array, std::span<const std::int64_t> shape) {
  if (shape.size() > TensorView::kMaxRank) {
    fail(array.name, " has shape [", join(shape), "]; no argument has more than ",
         TensorView::kMaxRank, " axes");
  }
  array.view.rank = static_cast<int>(shape.size());
  std::ranges::copy(shape, array.view.shape.begin());
}

/// Names are slow to get from NumPy, so each dtype that Regard takes is looked up once.
DType named_dtype(const Array& array, Access access) {
  static constinit Imported dtype_name("regard._arrays", "dtype_name");
  static const nb::handle known = PyDict_New();
  const nb::object dtype = dtype_of(array);
  if (const nb::handle code = PyDict_GetItem(known.ptr(), dtype.ptr()); code.is_valid()) {
    return static_cast<DType>(nb::cast<int>(code));
  }
  const nb::object text = dtype_name(dtype);
  const std::string_view name = to_text(array.name, text);
  if (access == Access::scratch && (name == "uint8" || name == "int8")) return DType::boolean;
  try {
    const DType parsed = parse_dtype(name);
    known[dtype] = static_cast<int>(parsed);
    return parsed;
  } catch (const InvalidArgument&) {
    refuse_dtype(array);
  }
}

void read_numpy(Array& array, Access access) {
  static constinit Imported ndarray("numpy", "ndarray");
  if (!array.object.type().is(*ndarray) && nb::hasattr(array.object, "mask")) {
    wrong_type(array.name, array.object, "an array that is not masked");
  }
  array.view.dtype = named_dtype(array, access);
  // Without PyBUF_FORMAT, NumPy also exports the dtypes that have no format code, as bfloat16.
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.object.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  if (writes(access) && buffer.readonly != 0) refuse_read_only(array);
  array.view.data = buffer.buf;
  set_shape(array, {buffer.shape, static_cast<std::size_t>(buffer.ndim)});
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    if (buffer.shape[axis] > 1 && buffer.strides[axis] % buffer.itemsize != 0) {
      fail(array.name, " has a stride of ", buffer.strides[axis], " bytes on axis ", axis,
           ", which is not a whole number of its ", buffer.itemsize, "-byte elements; pass a copy");
    }
    array.view.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
}

DType dlpack_dtype(const Array& array, nb::dlpack::dtype element, Access access) {
  for (const auto& [dtype, code] : dlpack::kCodes) {
    if (element == dlpack::element(code, size_of(dtype))) return dtype;
  }
  const bool bytes = element == dlpack::element(dlpack::Code::UInt, 1) ||
                     element == dlpack::element(dlpack::Code::Int, 1);
  if (access != Access::scratch || !bytes) refuse_dtype(array);
  return DType::boolean;
}

Device dlpack_device(const Array& array, nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return {DeviceType::cuda, device.device_id};
    default:
      if (const DeviceFamily* family = added_family_for_dlpack(device.device_type)) {
        return {family->type, device.device_id};
      }
      fail(array.name, " is on DLPack device type ", device.device_type,
           "; Regard runs on the CPU and on CUDA GPUs, and no plugin has added that type");
  }
}

void read_dltensor(Array& array, const dlpack::Tensor& tensor, Access access) {
  TensorView& view = array.view;
  view.dtype = dlpack_dtype(array, tensor.dtype, access);
  view.device = dlpack_device(array, tensor.device);
  set_shape(array, {tensor.shape, static_cast<std::size_t>(tensor.ndim)});
  view = view.contiguous_at(static_cast<std::byte*>(tensor.data) + tensor.byte_offset);
  if (tensor.strides != nullptr) std::copy_n(tensor.strides, view.rank, view.strides.begin());
}

/// PyTorch's C interface, or null where this release has none.
const dlpack::ExchangeApi* exchange_api(nb::handle type) {
  static const nb::handle attribute = interned("__dlpack_c_exchange_api__");
  // The GIL guards these. The capsule is kept, so that no other can take its address.
  static nb::handle last_capsule;
  static const dlpack::ExchangeApi* last_api = nullptr;
  nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (!capsule.is(last_capsule)) {
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    PyErr_Clear();
    const bool usable =
        api != nullptr && api->major == dlpack::kMajorVersion && api->view != nullptr;
    last_api = usable ? api : nullptr;
    std::exchange(last_capsule, capsule.release()).dec_ref();
  }
  return last_api;
}

/// A view of storage that was freed, as offloading does, has its bare offset for an address.
bool has_storage(const Array& array) {
  constexpr std::uint64_t kBeyondAnyOffset = std::uint64_t{1} << 45U;  // 32 TiB.
  const auto address = reinterpret_cast<std::uintptr_t>(array.view.data);
  if (address >= kBeyondAnyOffset) return true;
  static const nb::handle storage_offset = interned("storage_offset");
  const auto offset = nb::cast<std::uintptr_t>(array.object.attr(storage_offset)());
  return address != offset * size_of(array.view.dtype);
}

/// Neither synchronises nor allocates.
bool read_torch_directly(Array& array, Access access) {
  const dlpack::ExchangeApi* api = exchange_api(array.object.type());
  dlpack::Tensor tensor;
  if (api == nullptr || api->view(array.object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  // As a plan that needs no workspace is given.
  const bool empty_scratch = access == Access::scratch && tensor.ndim == 1 && tensor.shape[0] == 0;
  if (tensor.data == nullptr && !empty_scratch) return false;
  read_dltensor(array, tensor, access);
  return empty_scratch || has_storage(array);
}

/// Slower, but works in every release, and says what is wrong with a tensor that has no memory.
void read_torch_attributes(Array& array, Access access) {
  using Extents = std::vector<std::int64_t>;
  static constinit Imported describe(kTorchModule, "describe");
  const auto [address, gpu, shape, strides] = nb::cast<std::tuple<nb::int_, int, Extents, Extents>>(
      describe(to_str(array.name), array.object));
  array.view.data = PyLong_AsVoidPtr(address.ptr());
  array.view.dtype = named_dtype(array, access);
  array.view.device = gpu < 0 ? Device{} : Device{DeviceType::cuda, gpu};
  set_shape(array, shape);
  std::ranges::copy(strides, array.view.strides.begin());
}

void read_torch(Array& array, Access access) {
  static const nb::handle is_neg = interned("is_neg");
  // Such a view's memory holds the negatives of its values.
  if (access != Access::own && array.object.attr(is_neg)().is(Py_True)) {
    if (access != Access::read) {
      fail(array.name, " is a lazily negated view; pass ", array.name, ".resolve_neg()");
    }
    array.object = array.object.attr("resolve_neg")();
  }
  if (!read_torch_directly(array, access)) read_torch_attributes(array, access);
}

void read_dlpack(Array& array, Access access, Stream stream) {
  static constinit Imported export_capsule("regard._arrays", "export_capsule");
  array.lease =
      export_capsule(to_str(array.name), array.object, reinterpret_cast<std::uintptr_t>(stream));
  // The capsule keeps its name, so its own destructor ends the lease.
  PyObject* capsule = array.lease.ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    const void* tensor = PyCapsule_GetPointer(capsule, "dltensor");
    read_dltensor(array, *static_cast<const dlpack::Tensor*>(tensor), access);
    return;
  }
  const auto* versioned = static_cast<const dlpack::VersionedTensor*>(
      PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (versioned == nullptr || versioned->major != dlpack::kMajorVersion) {
    wrong_type(array.name, array.object, "an array whose __dlpack__ gives a DLPack 1 capsule");
  }
  if (writes(access) && (versioned->flags & dlpack::VersionedTensor::kReadOnly) != 0) {
    refuse_read_only(array);
  }
  if (access != Access::read && (versioned->flags & dlpack::VersionedTensor::kCopied) != 0) {
    fail(array.name, " gives only a copy through DLPack, but Regard needs its own memory");
  }
  read_dltensor(array, versioned->tensor, access);
}

}  // namespace

bool is_of_another_library(nb::handle object) { return !is_numpy(object) && !is_torch(object); }

Array import_array(std::string_view name, nb::handle object, Access access, Stream stream) {
  Array array{.name = std::string(name), .object = nb::borrow(object)};
  if (is_numpy(object)) {
    read_numpy(array, access);
  } else if (is_torch(object)) {
    array.library = Library::torch;
    read_torch(array, access);
  } else if (nb::hasattr(object, "__dlpack__")) {
    array.library = Library::dlpack;
    read_dlpack(array, access, stream);
  } else {
    wrong_type(name, object, kAnArray);
  }
  return array;
}

nb::object dtype_of(const Array& array) {
  static const nb::handle attribute = interned("dtype");
  return nb::getattr(array.object, attribute);
}

bool requires_grad(const Array& array) {
  static const nb::handle attribute = interned("requires_grad");
  // PyTorch gives integers no gradient.
  if (array.library != Library::torch || kIndexDTypes.contains(array.view.dtype)) return false;
  return nb::getattr(array.object, attribute).is(Py_True);
}

void check_unmoved(const Array& array) {
  if (array.library != Library::torch) return;
  const TensorView& then = array.view;
  const TensorView now = import_array(array.name, array.object, Access::own).view;
  if (now.data != then.data || now.dtype != then.dtype || now.shape != then.shape ||
      now.strides != then.strides) {
    fail(array.name, " was resized or moved after planning; make a new plan");
  }
}

}  // namespace regard::python
