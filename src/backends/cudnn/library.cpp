#include "backends/cudnn/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <mutex>
#include <string_view>

#include "core/text.hpp"

namespace regard::cudnn {
namespace {

constexpr const char* kFileName = "libcudnn.so.9";
constexpr const char* kGraphFileName = "libcudnn_graph.so.9";
constexpr std::string_view kAdvice =
    "install cuDNN 9.19 or later, as with `pip install --upgrade nvidia-cudnn-cu13` (or -cu12)";

constexpr std::size_t kOldest = 91000;
/// Before this, ragged batches ran only on SM 9.x and 10.x.
constexpr std::size_t kOldestForEveryGpu = 91801;
/// The frontend's own list of releases whose attention gives wrong results.
constexpr std::array<std::size_t, 3> kKnownBad{91000, 91001, 91400};

struct Directories {
  std::mutex mutex;
  std::vector<std::string> paths;
};

Directories& directories() {
  static auto* const added = new Directories;
  return *added;
}

void* open(const std::string& file) { return dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL); }

Library loader_failure() {
  const char* error = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread.
  return {.failure = error == nullptr ? "the loader gave no reason" : error};
}

Library open_whole(const std::string& file) {
  void* handle = open(file);
  link_map* loaded = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) {
    return loader_failure();
  }
  // libcudnn only forwards its calls, and aborts the process if the library behind it is missing.
  const auto beside = std::filesystem::path(loaded->l_name).replace_filename(kGraphFileName);
  const bool whole = open(beside) != nullptr || open(kGraphFileName) != nullptr;
  void* get_version = whole ? dlsym(handle, "cudnnGetVersion") : nullptr;
  if (get_version == nullptr) {
    Library failure = loader_failure();
    dlclose(handle);
    return failure;
  }
  return {.handle = handle, .version = reinterpret_cast<std::size_t (*)()>(get_version)()};
}

std::vector<std::string> files_to_try() {
  if (dlopen(kFileName, RTLD_NOW | RTLD_NOLOAD) != nullptr) return {kFileName};
  // Packages come before the system: a PyTorch that is imported later gets whichever is loaded.
  std::vector<std::string> files;
  const std::lock_guard lock(directories().mutex);
  for (const std::string& directory : directories().paths) {
    const auto file = std::filesystem::path(directory) / kFileName;
    if (std::error_code unreadable; exists(file, unreadable)) files.push_back(file);
  }
  files.emplace_back(kFileName);
  return files;
}

}  // namespace

Library open_library(const std::vector<std::string>& files) {
  std::vector<std::string> failures;
  for (const std::string& file : files) {
    Library opened = open_whole(file);
    if (opened.handle != nullptr) return opened;
    failures.push_back(std::move(opened.failure));
  }
  return {.failure = concat("cuDNN 9 could not be loaded (", join(failures), "); ", kAdvice)};
}

const Library& library() {
  static const auto* const found = new Library(open_library(files_to_try()));
  return *found;
}

void add_library_directory(const std::string& directory) {
  const std::lock_guard lock(directories().mutex);
  directories().paths.push_back(directory);
}

std::string version_text(std::size_t version) {
  return concat(version / 10000, '.', version / 100 % 100, '.', version % 100);
}

std::optional<std::string> version_fault(std::size_t version, int compute_capability) {
  const int major = compute_capability / 10;
  const std::size_t oldest = major == 9 || major == 10 ? kOldest : kOldestForEveryGpu;
  if (version < oldest) {
    return concat("cuDNN ", version_text(version), " is too old for SM ", major, '.',
                  compute_capability % 10, "; ", kAdvice);
  }
  if (std::ranges::find(kKnownBad, version) != kKnownBad.end()) {
    return concat("cuDNN ", version_text(version), " is known to give wrong results; ", kAdvice);
  }
  return std::nullopt;
}

}  // namespace regard::cudnn
