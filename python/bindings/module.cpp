#include <exception>

#include "bindings.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

/// The other errors derive from standard ones, which nanobind translates as Regard wants them.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Unsupported& error) {
    static constinit Imported type("regard._reports", "Unsupported");
    PyErr_SetObject((*type).ptr(), type(to_python(error.selection())).ptr());
  } catch (const InvalidType& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace
}  // namespace regard::python

NB_MODULE(_core, module) {
  using namespace regard::python;
  // A plan in a global outlives the interpreter's clean-up, and that is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = REGARD_VERSION;
  bind_config(module);
  bind_selection(module);
  bind_plan(module);
  bind_operations(module);
  bind_measure(module);
  bind_cudnn(module);
}
