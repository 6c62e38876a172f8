// One call from Python: its stream, its allocator and its duty to autograd.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "arrays.hpp"

namespace regard::python {

/// What a Python list given in place of an array becomes.
enum class Elements : std::uint8_t { indices, reals, reals_or_flags };

/// The first array, q, decides the device, the stream and the library of the results.
class Call {
 public:
  Call(std::string_view name, nb::handle first);

  const Array& first() const { return first_; }
  Array& first() { return first_; }
  Stream stream() const { return stream_; }

  Array array(std::string_view name, nb::handle object, Access access = Access::read);
  Array array_or_list(std::string_view name, nb::handle object, Elements elements, Access access);

  /// Notes an array that the results depend on, for autograd.
  void depend_on(const Array& array);

  /// A new row-major array of the first array's library, device and dtype, or of float32.
  Array allocate(std::string_view name, const TensorView& shape, bool float32 = false) const;

  /// After the work was launched: an array from `allocate`, ready to return.
  nb::object deliver(const Array& result) const;

  /// After the work was launched: tells the caller's library that its array was written.
  void overwrote(const Array& array) const;

  /// Waits for GPU work, unless the first array's library is known to keep order on `stream()`.
  void wait_if_foreign(const TensorView& written) const;

 private:
  void forbid_backward(const Array& result) const;

  Array first_;
  Stream stream_ = nullptr;
  std::vector<nb::object> differentiable_;
};

}  // namespace regard::python
