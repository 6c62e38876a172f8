// From the form that backends receive back to a caller's, for a backend that calls on.
#pragma once

#include "regard/request.hpp"

namespace regard {

/// `tensors`, which have four axes, with three again where `batch` is ragged.
Tensors callers_tensors(const Tensors& tensors, const Batch& batch);

/// The options that would make this request, with every default spelt out.
Options callers_options(const Request& request);

}  // namespace regard
