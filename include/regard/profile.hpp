// The order of backends that tuning found on one machine, and its file.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "regard/config.hpp"

namespace regard {

/// What tuning tells apart: `config` without the fields that vary between one layer's calls.
Config layer_of(const Config& config);

struct TunedLayer {
  Config layer{};
  std::vector<std::string> ranking{};  // Fastest first.
  std::vector<std::string> failed{};   // These gave a wrong result, and are passed over.

  bool operator==(const TunedLayer&) const = default;
};

/// Selection follows a profile only on the device, and with the versions, that it names.
struct Profile {
  std::string path{};
  std::string fault{};    // Why the file could not be read; empty if it could.
  std::string release{};  // Regard's version.
  std::string device{};   // `DeviceInfo::product`
  std::map<std::string, std::string> versions{};  // `Backend::version` of each one that was timed.
  std::vector<TunedLayer> layers{};
};

/// A file that is missing or damaged gives a profile with a `fault`, which selection sets aside.
std::shared_ptr<const Profile> read_profile(const std::filesystem::path& path);

/// Replaces the file in one step, or throws `std::filesystem::filesystem_error` and leaves it.
void write_profile(const Profile& profile, const std::filesystem::path& path);

/// Puts a profile in force for the process. With null, `REGARD_PROFILE` names it again.
void use_profile(std::shared_ptr<const Profile> profile);

/// Null if there is none. The variable's file is read when the variable is first seen or changes.
std::shared_ptr<const Profile> profile_in_force();

}  // namespace regard
