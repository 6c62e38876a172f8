#include <exception>
#include <filesystem>

#include "bindings.hpp"
#include "gil.hpp"
#include "regard/limits.hpp"
#include "regard/notices.hpp"
#include "regard/version.hpp"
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
  } catch (const InvalidArgument& error) {  // It may quote a path that is not UTF-8.
    PyErr_SetObject(PyExc_ValueError, to_str(error.what()).ptr());
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

void log_notice(const std::string& notice) {
  static constinit Imported get_logger("logging", "getLogger");
  const Locked locked;
  get_logger("regard").attr("warning")("%s", to_str(notice));
}

}  // namespace
}  // namespace regard::python

NB_MODULE(_core, module) {
  using namespace regard::python;
  // A plan in a global outlives the interpreter's clean-up, and that is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = to_str(regard::version());
  module.attr("MAX_HEAD_SIZE") = regard::kMaxHeadSize;
  regard::set_notice_handler(log_notice);
  bind_config(module);
  bind_capabilities(module);
  bind_selection(module);
  bind_plan(module);
  bind_operations(module);
  bind_outline(module);
  bind_measure(module);
  bind_plugins(module);
  bind_cudnn(module);
  bind_tiles(module);
  bind_xla(module);
  // Now, as its notices need the GIL, which a thread that waits for it later might hold.
  regard::Registry::global();
}
