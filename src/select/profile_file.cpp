// Reading and replacing a profile's file.
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>
#include <system_error>

#include "core/text.hpp"
#include "regard/profile.hpp"
#include "select/profile_text.hpp"

namespace regard {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kMostBytes = 1 << 20;  // A layer takes about 200.

std::string read_text(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(path, error);  // Fails for all but regular files.
  if (error) fail("it cannot be read: ", error.message());
  if (bytes > kMostBytes) fail("it has ", bytes, " bytes, and the most is ", kMostBytes);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("it cannot be read: ", std::generic_category().message(errno));
  return {std::istreambuf_iterator<char>(file), {}};
}

/// Returns false, with `errno` set, unless the text has reached the disk.
bool write_new_file(const fs::path& path, const std::string& text) {
  std::FILE* file = std::fopen(path.c_str(), "wx");
  if (file == nullptr) return false;
  const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size() &&
                       std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  return std::fclose(file) == 0 && written;
}

}  // namespace

std::shared_ptr<const Profile> read_profile(const fs::path& path) {
  Profile profile;
  try {
    profile = selecting::parse_profile(read_text(path));
  } catch (const InvalidArgument& fault) {
    profile.fault = fault.what();
  }
  profile.path = path.string();
  return std::make_shared<const Profile>(std::move(profile));
}

void write_profile(const Profile& profile, const fs::path& path) {
  const auto refuse = [&](std::error_code error) {
    throw fs::filesystem_error("cannot write the profile", path, error);
  };
  const fs::path target = fs::weakly_canonical(path);  // A link keeps pointing to the profile.
  if (fs::exists(target) && !fs::is_regular_file(target)) {
    refuse(std::make_error_code(fs::is_directory(target) ? std::errc::is_a_directory
                                                         : std::errc::invalid_argument));
  }
  const fs::path draft = concat(target.string(), '.', std::random_device()(), ".tmp");
  if (!write_new_file(draft, selecting::format_profile(profile)) ||
      std::rename(draft.c_str(), target.c_str()) != 0) {
    const std::error_code error(errno, std::generic_category());
    std::remove(draft.c_str());
    refuse(error);
  }
}

}  // namespace regard
