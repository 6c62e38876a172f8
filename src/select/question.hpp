// All that a selection depends on, beside the backends that are registered.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "regard/profile.hpp"
#include "regard/selection.hpp"

namespace regard::selecting {

struct Question {
  Config config{};
  const Platform* platform = nullptr;
  std::string forced{};
  std::string_view forced_by{};  // A literal.
  std::vector<std::string> without{};
  std::shared_ptr<const Profile> profile{};

  bool operator==(const Question&) const = default;
};

}  // namespace regard::selecting
