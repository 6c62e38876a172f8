// The parts of the extension module `regard._core`.
#pragma once

#include <nanobind/nanobind.h>

#include "regard/selection.hpp"

namespace regard::python {

namespace nb = nanobind;

void bind_config(nb::module_& module);
void bind_selection(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_measure(nb::module_& module);
void bind_cudnn(nb::module_& module);

/// As a `regard.Selection`.
nb::object to_python(const Selection& selection);

}  // namespace regard::python
