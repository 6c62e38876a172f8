// Starting a compiled kernel from the host.
#pragma once

#include <memory>

#include "backends/hopper/kernels.hpp"
#include "regard/backend.hpp"

namespace regard::hopper {

/// A plan that runs `kernel`. Throws `Declined` for a batch beyond its 32-bit counts.
std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel);

}  // namespace regard::hopper
