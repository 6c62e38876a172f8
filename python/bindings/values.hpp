// Python scalars as C++ values. Each refusal names the argument and what it holds.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "gil.hpp"
#include "regard/request.hpp"

namespace regard::python {

namespace nb = nanobind;

/// Throws `InvalidType`: "scale is 'x' (str); expected a number".
[[noreturn]] void wrong_type(std::string_view name, nb::handle value, std::string_view expected);

bool is_list(nb::handle value);    // Or a tuple.
bool is_number(nb::handle value);  // A real scalar of Python's or NumPy's, but not a bool.

bool to_flag(std::string_view name, nb::handle value);
std::int64_t to_integer(std::string_view name, nb::handle value);
int to_int(std::string_view name, nb::handle value);
double to_real(std::string_view name, nb::handle value);

/// Valid while `value` lives.
std::string_view to_text(std::string_view name, nb::handle value);

/// From a name, or from a NumPy or PyTorch dtype.
DType to_dtype(std::string_view name, nb::handle value);

Window to_window(std::string_view name, nb::handle value);
BlockMaskSize to_block_mask_size(std::string_view name, nb::handle value);

/// A backend's name, as given; empty for None.
std::string to_backend(nb::handle value);

/// From a string, bytes or a path object.
std::filesystem::path to_path(std::string_view name, nb::handle value);

/// Bytes that are not UTF-8, as a path may hold, are shown as escapes.
nb::str to_str(std::string_view text);

nb::object to_tuple(const TensorView::Extents& extents, int rank);

/// An attribute of a module, imported at first use and never released. Declare one `constinit`:
/// an import lets go of the GIL, which inside a static's guarded initialiser can deadlock.
class Imported {
 public:
  constexpr Imported(const char* module, const char* attribute)
      : module_(module), attribute_(attribute) {}

  nb::handle operator*() { return value_ != nullptr ? value_ : load(); }

  template <class... Arguments>
  nb::object operator()(Arguments&&... arguments) {
    return unless_ending([&] { return (**this)(std::forward<Arguments>(arguments)...); });
  }

 private:
  PyObject* load();

  const char* module_;
  const char* attribute_;
  PyObject* value_ = nullptr;
};

}  // namespace regard::python
