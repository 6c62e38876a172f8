// Adding plugins to the process.
#pragma once

#include <filesystem>

#include "regard/plugins.hpp"
#include "regard/selection.hpp"

namespace regard::plugins {

/// `registry` is the global one, which may still be under construction.
Plugin load(const std::filesystem::path& path, Registry& registry);

/// Loads each path in `REGARD_PLUGINS`. One that fails gives a notice.
void load_listed(Registry& registry);

}  // namespace regard::plugins
