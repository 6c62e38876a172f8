// What a backend may be called.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "regard/backend.hpp"

namespace regard::selecting {

using Backends = std::span<const Backend* const>;

/// Whatever the letter case.
bool same_name(std::string_view a, std::string_view b);

/// Null if none has this name. vLLM's names do not count.
const Backend* named(Backends backends, std::string_view name);

/// Throws if a new backend may not have this name.
void check_new_name(Backends known, std::string_view name);

struct Meaning {
  const Backend* backend = nullptr;
  std::string note{};  // Set if the name was vLLM's for a backend that is called otherwise here.
};

/// The backend that a user means. An unknown name throws, and is called `argument`.
Meaning interpret(Backends known, std::string_view name, bool vision, std::string_view argument);

/// Throws unless it is a backend's name, or that of a library which a host may add as one.
void check_library_name(Backends known, std::string_view name, std::string_view argument);

}  // namespace regard::selecting
