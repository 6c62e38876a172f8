// A plugin's tables as backends and platforms. Both throw `InvalidArgument` for a faulty table.
#pragma once

#include <memory>

#include "platform/platforms.hpp"
#include "regard/backend.hpp"
#include "regard/plugin.h"

namespace regard::plugins {

std::shared_ptr<const Backend> adapt(const RegardBackend& backend, const RegardPlugin& plugin);

DeviceFamily adapt(const RegardPlatform& platform);

}  // namespace regard::plugins
