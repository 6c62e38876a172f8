// Adding backends and platforms from Python.
#include "regard/plugins.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "plugin/staging.hpp"
#include "python_backend.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

nb::object load(nb::handle path) {
  static constinit Imported record("regard._reports", "Plugin");
  const Plugin plugin = load_plugin(to_path("path", path));
  return record(plugin.name, plugin.version, to_str(plugin.path), plugin.backends,
                plugin.platforms);
}

std::string stage(const std::string& name, nb::handle platform) {
  const Platform& device = to_platform(platform);
  const auto backend = plugins::staged(Registry::global().find(name), device);
  Registry::global().add(backend);
  return std::string(backend->name());
}

}  // namespace

void discover_plugins() {
  static constinit Imported discover("regard._plugins", "discover");
  static bool done = false;  // The GIL guards it.
  if (!done) done = discover().is(Py_True);
}

void bind_plugins(nb::module_& module) {
  using nb::arg;
  module.def("load_plugin", load, arg("path").none());
  module.def(
      "register_backend",
      [](nb::handle bridge) { Registry::global().add(to_backend_object(bridge)); }, arg("bridge"));
  module.def(
      "unregister_backend",
      [](const std::string& name) { Registry::global().remove(Registry::global().find(name)); },
      arg("name"));
  module.def(
      "backend_name",
      [](nb::handle name, const std::string& argument, bool vision) {
        discover_plugins();
        return to_str(Registry::global().find(to_text(argument, name), argument, vision).name());
      },
      arg("name"), arg("argument") = "backend", arg("vision") = false);
  module.def("stage", stage, arg("backend"), arg("platform"));
}

}  // namespace regard::python
