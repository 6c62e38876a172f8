// Views of NumPy, PyTorch and DLPack arrays, taken without a copy.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "regard/tensor.hpp"

namespace regard::python {

namespace nb = nanobind;

enum class Library : std::uint8_t { numpy, torch, dlpack };

enum class Access : std::uint8_t {
  read,     // During this call.
  hold,     // Read again at every run of a plan.
  write,    // A result.
  own,      // Made by Regard or imported before, so only its layout is read.
  scratch,  // Written as bytes: uint8 and int8 are taken too, and appear as `DType::boolean`.
};

struct Array {
  std::string name{};
  Library library = Library::numpy;
  nb::object object{};
  nb::object lease{};  // A DLPack capsule, which keeps the memory valid.
  TensorView view{};
};

/// Whether it is neither NumPy's nor PyTorch's.
bool is_of_another_library(nb::handle object);

/// A DLPack producer on a GPU is asked to make its array ready for `stream`.
Array import_array(std::string_view name, nb::handle object, Access access,
                   Stream stream = nullptr);

/// The `dtype` attribute of a NumPy array or a tensor.
nb::object dtype_of(const Array& array);

bool requires_grad(const Array& array);

/// PyTorch can give a live tensor other memory, as `resize_` and `Module.to` do.
void check_unmoved(const Array& array);

/// Only for use once a tensor has been seen, since it imports torch.
inline constexpr const char* kTorchModule = "regard._torch";

}  // namespace regard::python
