// One call from Python: its stream, its allocator and its duties to autograd and to other
// libraries.
#pragma once

#include <string_view>
#include <vector>

#include "arrays.hpp"
#include "core/option_list.hpp"

namespace regard::python {

/// From a handle, or an object that has one.
Stream to_stream(nb::handle given);

/// The first array, q, decides the device, the stream and the library of the results.
class Call {
 public:
  /// `stream` is the argument of that name.
  Call(std::string_view name, nb::handle first, nb::handle stream);

  const Array& first() const { return first_; }
  Array& first() { return first_; }
  Stream stream() const { return stream_; }

  Array array(std::string_view name, nb::handle object, Access access = Access::read);
  Array array_or_list(std::string_view name, nb::handle object, Elements elements, Access access);

  /// Notes an array that the results depend on, for autograd and as `uses` does.
  void depend_on(const Array& array);

  /// Notes an array that the work reads or writes, for `launched`.
  void uses(const Array& array);

  /// A new row-major array of the first array's library, device and dtype, or of float32.
  Array allocate(std::string_view name, const TensorView& shape, bool float32 = false);

  /// After the work was launched: an array from `allocate`, ready to return.
  nb::object deliver(const Array& result) const;

  /// After the work was launched: tells the caller's library that its array was written.
  void overwrote(const Array& array) const;

  /// Whether GPU work goes on after the call has returned, as it does on a known stream.
  bool is_asynchronous() const { return asynchronous_; }

  /// Scratch memory on a device, for a first array that is neither NumPy's nor PyTorch's.
  Array borrow_bytes(std::string_view name, std::size_t bytes);

  /// Call it once the work was launched. Waits for it, unless the first array's library is known to
  /// keep order on `stream()`; then it keeps other libraries' arrays alive until the work is over.
  void launched(const TensorView& written);

  /// Waits for all that is queued on `stream()`, by reading a byte of an array on the device.
  void wait(const TensorView& any) const;

 private:
  Array allocate_foreign(std::string_view name, const TensorView& wanted, nb::handle dtype);
  void forbid_backward(const Array& result) const;

  Array first_;
  Stream stream_ = nullptr;
  bool asynchronous_ = false;
  std::vector<nb::object> differentiable_;
  std::vector<nb::object> leases_;
};

}  // namespace regard::python
