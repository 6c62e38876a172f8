// Reaching a device's backend with arrays that are on the host, as the conformance suite's are.
#pragma once

#include <memory>

#include "regard/backend.hpp"

namespace regard::plugins {

/// A CPU backend, named "<name>_staged", that copies each call to `device` and the results back.
/// The copies keep their strides, alignment and overlaps.
std::shared_ptr<const Backend> staged(const Backend& backend, const Platform& device);

}  // namespace regard::plugins
