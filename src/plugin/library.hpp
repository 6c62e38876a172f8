// Opening a plugin's shared library.
#pragma once

#include <filesystem>

#include "regard/plugin.h"

namespace regard::plugins {

/// The table that it exports, of this major version. Otherwise throws `InvalidArgument`.
const RegardPlugin& open_library(const std::filesystem::path& path);

}  // namespace regard::plugins
