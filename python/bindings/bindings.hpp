// The parts of the extension module `regard._core`.
#pragma once

#include <nanobind/nanobind.h>

#include "regard/selection.hpp"

namespace regard::python {

namespace nb = nanobind;

void bind_config(nb::module_& module);
void bind_capabilities(nb::module_& module);
void bind_selection(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_outline(nb::module_& module);
void bind_measure(nb::module_& module);
void bind_plugins(nb::module_& module);
void bind_cudnn(nb::module_& module);
void bind_tiles(nb::module_& module);
void bind_xla(nb::module_& module);

/// Adds the adapters and the entry points' plugins, the first time that it is called.
void discover_plugins();

/// The first GPU for None, or the CPU if there is none.
const Platform& to_platform(nb::handle name);

/// From and to a `regard.Capabilities`.
Capabilities to_capabilities(nb::handle declared);
nb::object to_python(const Capabilities& declared);

/// As a `regard.Selection`.
nb::object to_python(const Selection& selection);

}  // namespace regard::python
