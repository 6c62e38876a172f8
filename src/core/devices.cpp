#include "core/devices.hpp"

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <limits>
#include <mutex>
#include <ostream>
#include <string>

#include "core/text.hpp"

namespace regard {
namespace {

struct Names {
  std::mutex mutex;
  std::deque<std::string> by_value{"cpu", "cuda"};  // Growing it moves none of them.
};

Names& names() {
  static auto* const state = new Names;
  return *state;
}

}  // namespace

DeviceType device_type_named(std::string_view name) {
  auto& [mutex, by_value] = names();
  const std::scoped_lock lock(mutex);
  const auto value = std::ranges::find(by_value, name) - by_value.begin();
  if (value > std::numeric_limits<std::uint8_t>::max()) {
    fail("device '", name, "' is one too many: there are already ", value, " kinds");
  }
  if (value == std::ssize(by_value)) by_value.emplace_back(name);
  return static_cast<DeviceType>(value);
}

std::string_view name_of(DeviceType type) {
  auto& [mutex, by_value] = names();
  const std::scoped_lock lock(mutex);
  const auto value = static_cast<std::size_t>(type);
  return value < by_value.size() ? std::string_view(by_value[value]) : "unknown";
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  stream << name_of(device.type);
  return device.type == DeviceType::cpu ? stream : stream << ':' << device.index;
}

bool is_untried(const DeviceInfo& device) {
  const char* variable = std::getenv("REGARD_UNTRIED");
  const std::string_view asked = variable == nullptr ? "" : variable;
  if (asked == "1") return true;
  if (!asked.empty() && asked != "0")
    fail("REGARD_UNTRIED is '", printable(asked), "'; it must be 0 or 1");
  return device.device.type == DeviceType::cuda && device.compute_capability / 10 != 9;
}

}  // namespace regard
