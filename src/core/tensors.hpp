// Checks of q, k, v, out and lse that both planning and running make.
#pragma once

#include <optional>
#include <string_view>

#include "core/arguments.hpp"
#include "regard/request.hpp"

namespace regard {

/// The form that backends receive.
Tensors four_axes(const Tensors& tensors);

/// A row-major view, at address 0, with the shape and dtype that `out` must have.
TensorView contiguous_output(const Tensors& tensors);

/// The name of the first of q, k, v and out whose rows are not aligned.
std::optional<std::string_view> first_unaligned(const Tensors& tensors);

/// Whether v is a view of fewer leading channels of k.
bool values_lie_in_keys(const Tensors& tensors);

void check_apart_from_options(const Argument& output, const Batch& batch);

/// Checks out and lse against inputs that have been checked.
void check_outputs(const Tensors& tensors, const Batch& batch, bool return_lse);

/// Checks that a run's q, k and v have the shapes, dtypes and device that were planned with.
void check_as_planned(const Tensors& tensors, const Request& request);

}  // namespace regard
