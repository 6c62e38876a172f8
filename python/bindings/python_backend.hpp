// A backend that is written in Python, as the registry sees it.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "regard/backend.hpp"

namespace regard::python {

/// From a `regard._backend.Bridge`.
std::shared_ptr<const Backend> to_backend_object(nanobind::handle bridge);

}  // namespace regard::python
