// A profile as text: one record a line, each a keyword and its value. docs/tuning.md has a sample.
#pragma once

#include <string>
#include <string_view>

#include "regard/profile.hpp"

namespace regard::selecting {

std::string format_profile(const Profile& profile);

/// Throws `InvalidArgument`, which names the line and the fault.
Profile parse_profile(std::string_view text);

}  // namespace regard::selecting
