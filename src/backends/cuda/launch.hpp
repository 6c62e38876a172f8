// Starting the compiled kernels from the host.
#pragma once

#include <memory>

#include "backends/cuda/kernels.hpp"
#include "regard/backend.hpp"

namespace regard::cuda {

/// A plan that runs `kernel`, or the plain one on a run whose rows are not aligned.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel);

}  // namespace regard::cuda
