// Loading plugins. plugin.h is what they are written against.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace regard {

struct Plugin {
  std::string name{};
  std::string version{};
  std::string path{};
  std::vector<std::string> backends{};
  std::vector<std::string> platforms{};
};

/// Adds all that a shared library offers, or throws `InvalidArgument` and adds nothing. No folder
/// is searched. A plugin is never unloaded, and loading it again changes nothing.
Plugin load_plugin(const std::filesystem::path& path);

}  // namespace regard
