// Which release this is.
#pragma once

#include <string_view>

namespace regard {

/// Of the library that is loaded: "0.1.0".
std::string_view version();

}  // namespace regard
