// Which release this is.
#pragma once

#include <string_view>

namespace regard {

/// Of the library that is loaded, as "major.minor.patch".
std::string_view version();

}  // namespace regard
