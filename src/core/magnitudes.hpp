// The factors that a kernel which computes in float32 can take.
#pragma once

#include <optional>
#include <string>

#include "regard/request.hpp"

namespace regard {

/// Why a scale or a slope could carry a score or a sum out of float32's range, if one could. Arrays
/// count only if they lie on the host.
std::optional<std::string> beyond_float32(const Request& request);

}  // namespace regard
