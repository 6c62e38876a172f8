// The kinds of device, to which plugins add.
#pragma once

#include <string_view>

#include "regard/tensor.hpp"

namespace regard {

/// A new name gets a new value, for good. That alone makes no platform of it.
DeviceType device_type_named(std::string_view name);

}  // namespace regard
