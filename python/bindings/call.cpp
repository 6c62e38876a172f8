#include "call.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <new>
#include <utility>

#include "bindings.hpp"
#include "core/text.hpp"
#include "dlpack.hpp"
#include "gil.hpp"
#include "in_flight.hpp"
#include "regard/platform.hpp"
#include "torch_memory.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

std::size_t bytes_of(const TensorView& view) {
  if (view.elements() >= std::numeric_limits<std::int64_t>::max() / size_of(view.dtype)) {
    throw std::bad_alloc();
  }
  return view.elements() * size_of(view.dtype);
}

/// A DLPack array that owns its memory, for a library whose allocator is unknown.
Array allocate_dlpack(std::string_view name, const TensorView& wanted) {
  const Device device = wanted.device;
  auto buffer = std::make_unique<Buffer>(
      platform(device).allocate(std::max<std::size_t>(bytes_of(wanted), 1)));
  void* data = buffer->get();
  const nb::capsule owner(buffer.release(),
                          [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  std::array<std::size_t, TensorView::kMaxRank> shape{};
  std::ranges::copy(wanted.shape, shape.begin());
  nb::ndarray<nb::array_api> exporter(data, wanted.rank, shape.data(), owner, nullptr,
                                      dlpack::element(wanted.dtype),
                                      dlpack::device_code(device.type), device.index);
  return {.name = std::string(name),
          .library = Library::dlpack,
          .object = nb::cast(exporter),
          .view = wanted.contiguous_at(data)};
}

}  // namespace

Stream to_stream(nb::handle given) {
  static constinit Imported handle_of("regard._arrays", "stream_handle");
  return PyLong_AsVoidPtr(handle_of(given).ptr());
}

Call::Call(std::string_view name, nb::handle first, nb::handle stream) {
  static constinit Imported capturing_stream("regard._arrays", "capturing_stream");
  discover_plugins();  // The array may be on a device of theirs.
  const bool foreign = is_of_another_library(first);
  const nb::object queue =
      stream.is_none() && foreign ? capturing_stream(first) : nb::borrow(stream);
  if (!queue.is_none()) stream_ = to_stream(queue);
  first_ = import_array(name, first, Access::read, stream_);
  const bool on_gpu = first_.view.device.type == DeviceType::cuda;
  if (!stream.is_none() && !(foreign && on_gpu)) {
    fail(
        "stream was given, but ", name,
        on_gpu ? " is a PyTorch tensor, which follows torch.cuda.stream" : " is not on a CUDA GPU");
  }
  asynchronous_ = on_gpu && (!foreign || !queue.is_none());
  if (on_gpu && !foreign) stream_ = current_stream(first_.view.device);
  depend_on(first_);
}

Array Call::array(std::string_view name, nb::handle object, Access access) {
  Array taken = import_array(name, object, access, stream_);
  depend_on(taken);
  return taken;
}

Array Call::array_or_list(std::string_view name, nb::handle object, Elements elements,
                          Access access) {
  if (!is_list(object)) return array(name, object, access);
  static constinit Imported from_list("regard._arrays", "from_list");
  const char* kinds = elements == Elements::indices ? "i"
                      : elements == Elements::reals ? "f"
                                                    : "fb";
  nb::object converted = from_list(to_str(name), object, kinds);
  if (is_asynchronous() && first_.library == Library::torch) {
    static constinit Imported upload(kTorchModule, "upload");
    converted = upload(to_str(name), converted, first_.object);
  }
  return array(name, converted, access);
}

void Call::depend_on(const Array& array) {
  if (requires_grad(array)) differentiable_.push_back(array.object);
  uses(array);
}

void Call::uses(const Array& array) {
  if (array.lease.is_valid() && is_asynchronous()) leases_.push_back(array.lease);
}

Array Call::allocate_foreign(std::string_view name, const TensorView& wanted, nb::handle dtype) {
  static constinit Imported empty("regard._arrays", "empty_on_gpu");
  if (!is_asynchronous()) return allocate_dlpack(name, wanted);
  const nb::object pooled = empty(first_.object, to_tuple(wanted.shape, wanted.rank), dtype);
  if (!pooled.is_none()) return array(name, pooled, Access::scratch);
  Array own = allocate_dlpack(name, wanted);
  leases_.push_back(own.object);
  return own;
}

Array Call::borrow_bytes(std::string_view name, std::size_t bytes) {
  const TensorView wanted = TensorView::contiguous(
      nullptr, DType::boolean, {static_cast<std::int64_t>(bytes)}, first_.view.device);
  return allocate_foreign(name, wanted, nb::str("uint8"));
}

Array Call::allocate(std::string_view name, const TensorView& shape, bool float32) {
  if (first_.library == Library::dlpack) {
    TensorView wanted = shape;
    wanted.dtype = float32 ? DType::float32 : first_.view.dtype;
    wanted.device = first_.view.device;
    return allocate_foreign(name, wanted, float32 ? nb::object(nb::str("float32")) : nb::none());
  }
  static constinit Imported numpy_empty("numpy", "empty");
  static constinit Imported numpy_float32("numpy", "float32");
  static constinit Imported torch_float32("torch", "float32");
  const bool is_numpy = first_.library == Library::numpy;
  const nb::object dtype =
      float32 ? nb::borrow(is_numpy ? *numpy_float32 : *torch_float32) : dtype_of(first_);
  const nb::object result = is_numpy ? numpy_empty(to_tuple(shape.shape, shape.rank), dtype)
                                     : empty_tensor(first_, shape, dtype);
  Array array = import_array(name, result, Access::own);
  if (!is_numpy) prefer_huge_pages(array.view);
  return array;
}

nb::object Call::deliver(const Array& result) const {
  if (result.library == Library::dlpack && !result.lease.is_valid()) {
    static constinit Imported adopt("regard._arrays", "adopt");
    return adopt(first_.object, result.object);
  }
  forbid_backward(result);
  return result.object;
}

void Call::overwrote(const Array& array) const {
  if (array.library != Library::torch) return;
  static constinit Imported mark_written(kTorchModule, "mark_written");
  mark_written(nb::make_tuple(array.object));
  forbid_backward(array);
}

void Call::launched(const TensorView& written) {
  if (!is_asynchronous()) return wait(written);
  if constexpr (kWithCuda) {
    if (leases_.empty()) return;
    // Their libraries would reuse the memory in the order of streams of their own.
    InFlight work;
    work.add(gpu::Queue::of(first_.view.device.index, stream_));
    std::move(work).release(std::make_shared<std::vector<nb::object>>(std::exchange(leases_, {})));
  }
}

void Call::wait(const TensorView& any) const {
  if (any.device.type == DeviceType::cpu || any.elements() == 0) return;
  const Unlocked unlocked;
  std::byte probe{};
  platform(any.device).copy(Direction::to_host, &probe, any.data, 1, stream_);
}

void Call::forbid_backward(const Array& result) const {
  if (differentiable_.empty() || result.library != Library::torch) return;
  static constinit Imported forbid(kTorchModule, "forbid_backward");
  nb::list inputs;
  for (const nb::object& input : differentiable_) inputs.append(input);
  forbid(result.object, inputs);
}

}  // namespace regard::python
