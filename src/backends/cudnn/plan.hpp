#pragma once

#include <memory>

#include "regard/backend.hpp"

namespace regard::cudnn {

/// Defined only in a build with cuDNN's headers.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device);

}  // namespace regard::cudnn
