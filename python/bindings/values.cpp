#include "values.hpp"

#include <utility>

#include "core/text.hpp"
#include "regard/backend.hpp"

namespace regard::python {
namespace {

bool is_flag(nb::handle value) {
  static constinit Imported numpy_bool("numpy", "bool_");
  return PyBool_Check(value.ptr()) || value.type().is(*numpy_bool);
}

std::string shown(nb::handle value) {
  static constinit Imported brief("reprlib", "repr");
  return nb::str(brief(value)).c_str();
}

}  // namespace

void wrong_type(std::string_view name, nb::handle value, std::string_view expected) {
  PyErr_Clear();
  fail<InvalidType>(name, " is ", shown(value), " (", nb::inst_name(value).c_str(), "); expected ",
                    expected);
}

bool is_list(nb::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

bool is_number(nb::handle value) {
  static constinit Imported real("numbers", "Real");
  return PyFloat_Check(value.ptr()) || (!is_flag(value) && nb::isinstance(value, *real));
}

bool to_flag(std::string_view name, nb::handle value) {
  if (!is_flag(value)) wrong_type(name, value, "True or False");
  return PyObject_IsTrue(value.ptr()) == 1;
}

std::int64_t to_integer(std::string_view name, nb::handle value) {
  const nb::object index = is_flag(value) ? nb::object() : nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) wrong_type(name, value, "an integer");
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow != 0) fail(name, " is ", shown(value), ", which does not fit in 64 bits");
  return number;
}

int to_int(std::string_view name, nb::handle value) {
  const std::int64_t number = to_integer(name, value);
  if (!std::in_range<int>(number)) fail(name, " is ", number, ", which does not fit in 32 bits");
  return static_cast<int>(number);
}

double to_real(std::string_view name, nb::handle value) {
  if (!is_number(value)) wrong_type(name, value, "a number");
  const double number = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    fail(name, " is ", shown(value), ", which does not fit in a float");
  }
  return number;
}

std::string_view to_text(std::string_view name, nb::handle value) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr && PyUnicode_Check(value.ptr())) {
    PyErr_Clear();
    fail(name, " is ", shown(value), ", which is not valid text");
  }
  if (text == nullptr) wrong_type(name, value, "a string");
  return {text, static_cast<std::size_t>(size)};
}

DType to_dtype(std::string_view name, nb::handle value) {
  static constinit Imported dtype_name("regard._arrays", "dtype_name");
  const nb::object text = dtype_name(value);
  if (text.is_none()) wrong_type(name, value, "a dtype's name, or a NumPy or PyTorch dtype");
  return parse_dtype(to_text(name, text), name);
}

Window to_window(std::string_view name, nb::handle value) {
  if (!is_list(value) || nb::len(value) != 2) wrong_type(name, value, "a pair, (left, right)");
  return {to_integer("window[0]", value[0]), to_integer("window[1]", value[1])};
}

BlockMaskSize to_block_mask_size(std::string_view name, nb::handle value) {
  if (!is_list(value) || nb::len(value) != 2) wrong_type(name, value, "a pair, (rows, keys)");
  const BlockMaskSize size{to_integer("block_mask_size[0]", value[0]),
                           to_integer("block_mask_size[1]", value[1])};
  if (size == BlockMaskSize{}) fail(name, " is (0, 0); each must be at least 1");
  return size;
}

std::string to_backend(nb::handle value) {
  if (value.is_none()) return {};
  const std::string_view name = to_text("backend", value);
  if (name.empty()) Registry::global().find(name);  // Throws: the core would take it for None.
  return std::string(name);
}

std::filesystem::path to_path(std::string_view name, nb::handle value) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(value.ptr(), static_cast<void*>(&encoded)) == 0) {
    wrong_type(name, value, "a path");
  }
  const auto bytes = nb::steal<nb::bytes>(encoded);
  if (bytes.size() == 0) fail(name, " is ''; expected a path");
  return bytes.c_str();
}

nb::str to_str(std::string_view text) {
  const nb::bytes bytes(text.data(), text.size());
  return nb::steal<nb::str>(PyUnicode_FromEncodedObject(bytes.ptr(), "utf-8", "backslashreplace"));
}

nb::object to_tuple(const TensorView::Extents& extents, int rank) {
  nb::object tuple = nb::steal(PyTuple_New(rank));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < rank; ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(extents[axis]).release().ptr());
  }
  return tuple;
}

PyObject* Imported::load() {
  value_ = nb::getattr(nb::module_::import_(module_), attribute_).release().ptr();
  return value_;
}

}  // namespace regard::python
