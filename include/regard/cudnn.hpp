// The `cudnn` backend's plans, which take a while to build and are then shared by all calls.
#pragma once

#include <cstdint>

#include "regard/request.hpp"

namespace regard::cudnn {

/// Builds the cuDNN plans for every call that is like this one but for its lengths, and has up to
/// `max_batch` sequences. Reads no array, so a few tokens will do. Throws `Unsupported` if the
/// backend cannot serve the call.
void warm(const Tensors& tensors, const Options& options = {}, std::int64_t max_batch = 64);

/// How many cuDNN plans this process has built.
std::int64_t plans_built();

}  // namespace regard::cudnn
