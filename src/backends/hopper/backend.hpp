#pragma once

#include <memory>

#include "gpu/host/chooser.hpp"
#include "regard/backend.hpp"

namespace regard::hopper {

std::shared_ptr<const Backend> make_backend();

const gpu::Menu& menu();

/// Only in a build with CUDA.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const gpu::Candidate& candidate);

}  // namespace regard::hopper
