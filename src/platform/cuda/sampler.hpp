// The time that a call adds to a layer of a model on a GPU. docs/performance.md has the method.
#pragma once

#include "regard/platform.hpp"

namespace regard::gpu {

Sampler make_sampler(const Platform& gpu, const LayerCall& call);

}  // namespace regard::gpu
