#include "plugin/loader.hpp"

#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>
#include <utility>

#include "plugin/abi.hpp"
#include "plugin/adapters.hpp"
#include "plugin/library.hpp"
#include "regard/notices.hpp"

namespace regard::plugins {
namespace {

/// Whatever can fail comes before the first change to the process.
Plugin add(const RegardPlugin& given, Registry& registry) {
  if (const auto failure = attempt(read(given, "RegardPlugin").start)) {
    fail("it failed to start: ", failure->why);
  }
  const RegardPlugin table = read(given, "RegardPlugin");
  Plugin plugin{.name = text_or(table.name), .version = text_or(table.version)};
  if (plugin.name.empty()) fail("it has no name");

  std::vector<DeviceFamily> families;
  for (const RegardPlatform* platform : entries(table.platforms)) {
    DeviceFamily family = adapt(*platform);
    check_new_family(family, families);
    plugin.platforms.emplace_back(name_of(family.type));
    families.push_back(std::move(family));
  }
  std::vector<std::shared_ptr<const Backend>> backends;
  for (const RegardBackend* backend : entries(table.backends)) {
    backends.push_back(adapt(*backend, table));
    plugin.backends.emplace_back(backends.back()->name());
    const DeviceType device = backends.back()->capabilities().device;
    if (!is_known(device) && std::ranges::count(families, device, &DeviceFamily::type) == 0) {
      fail("backend '", plugin.backends.back(), "' is for the device '", name_of(device),
           "', which is no platform's name");
    }
  }
  if (backends.empty() && families.empty()) fail("it has neither a backend nor a platform");

  registry.add(backends);
  for (DeviceFamily& family : families) add_family(std::move(family));
  return plugin;
}

}  // namespace

Plugin load(const std::filesystem::path& path, Registry& registry) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<const RegardPlugin*, Plugin>;
  const std::scoped_lock lock(mutex);
  try {
    const RegardPlugin& table = open_library(path);
    if (const auto found = loaded->find(&table); found != loaded->end()) return found->second;
    Plugin plugin = add(table, registry);
    plugin.path = std::filesystem::absolute(path).string();
    return (*loaded)[&table] = std::move(plugin);
  } catch (const InvalidArgument& fault) {
    fail("the plugin ", path.string(), " was not loaded: ", fault.what());
  }
}

void load_listed(Registry& registry) {
  const char* list = std::getenv("REGARD_PLUGINS");
  std::istringstream paths(list == nullptr ? "" : list);
  paths.exceptions(std::ios::badbit);  // Running out of memory is not the end of the list.
  for (std::string path; std::getline(paths, path, ':');) {
    try {
      if (!path.empty()) load(path, registry);
    } catch (const InvalidArgument& fault) {
      notify_once(fault.what(), concat("REGARD_PLUGINS: ", fault.what()));
    }
  }
}

}  // namespace regard::plugins
