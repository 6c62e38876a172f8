// Finding libcudnn at run time, and judging its version.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace regard::cudnn {

struct Library {
  void* handle = nullptr;   // From dlopen, and never closed.
  std::size_t version = 0;  // 91801 is 9.18.1.
  std::string failure{};    // Why there is no handle, and what to install.
};

/// Opens the first of `files` that loads whole. Each is a path, or a name for the system's loader.
Library open_library(const std::vector<std::string>& files);

/// The copy that the process has already, else one in an added directory, else the system's.
/// Only the first call looks.
const Library& library();

/// For a host that knows where packages are installed, as Python does.
void add_library_directory(const std::string& directory);

/// "9.18.1"
std::string version_text(std::size_t version);

/// Why this version must not be used on this GPU, and what to install.
std::optional<std::string> version_fault(std::size_t version, int compute_capability);

}  // namespace regard::cudnn
