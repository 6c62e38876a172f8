#pragma once

#include "gpu/host/chooser.hpp"

namespace regard::hopper {

const gpu::Menu& menu();

/// Only in a build with CUDA.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const gpu::Candidate& candidate);

}  // namespace regard::hopper
