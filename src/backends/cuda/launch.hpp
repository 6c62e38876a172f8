// Starting a compiled kernel from the host.
#pragma once

#include <memory>

#include "gpu/host/cost.hpp"
#include "regard/backend.hpp"

namespace regard::cuda {

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const gpu::Candidate& candidate);

}  // namespace regard::cuda
