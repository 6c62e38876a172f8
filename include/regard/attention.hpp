// The calls that most programs need.
#pragma once

#include <memory>

#include "regard/backend.hpp"
#include "regard/request.hpp"

namespace regard {

/// Checks the arguments and selects a backend for q's device. Launches and allocates nothing there,
/// so it may be called while a CUDA graph is captured; `stream` serves only `validate`.
std::unique_ptr<Plan> plan(const Tensors& tensors, const Options& options = {},
                           Stream stream = nullptr);

/// Plans and runs once, with a workspace of its own; the result is in `tensors.out`.
void attention(const Tensors& tensors, const Options& options = {}, Stream stream = nullptr);

}  // namespace regard
