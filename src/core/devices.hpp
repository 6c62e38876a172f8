// The kinds of device, to which plugins add.
#pragma once

#include <string_view>

#include "regard/capabilities.hpp"
#include "regard/tensor.hpp"

namespace regard {

/// A new name gets a new value, for good. That alone makes no platform of it.
DeviceType device_type_named(std::string_view name);

/// Whether the libraries that Regard wraps have never been run on such a device, or
/// `REGARD_UNTRIED=1` asks to act as if so.
bool is_untried(const DeviceInfo& device);

}  // namespace regard
