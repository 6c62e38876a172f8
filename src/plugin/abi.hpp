// The conventions of the C ABI: structs that grow, lists that end with null, and statuses.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.hpp"
#include "regard/plugin.h"

namespace regard::plugins {

/// A plugin's struct as this release knows it: fields that the plugin did not know are zero.
template <class Struct>
Struct read(const Struct& given, std::string_view name) {
  constexpr std::uint64_t kMostBytes = 1 << 16;
  if (given.size <= sizeof(given.size) || given.size > kMostBytes) {
    fail("a ", name, " has a size of ", given.size, "; it must be sizeof(", name, ')');
  }
  Struct known{};
  std::memcpy(&known, &given, std::min<std::uint64_t>(given.size, sizeof(Struct)));
  return known;
}

template <class Item>
std::vector<const Item*> entries(const Item* const* list) {
  std::vector<const Item*> all;
  while (list != nullptr && *list != nullptr) all.push_back(*list++);
  return all;
}

inline std::string text_or(const char* text, std::string_view otherwise = {}) {
  return printable(text == nullptr ? otherwise : text);
}

struct Failure {
  RegardStatus status;
  std::string why;
};

/// Calls a plugin's function, with a message as its last argument. A null one succeeds.
template <class Function, class... Arguments>
std::optional<Failure> attempt(Function* function, Arguments... arguments) {
  if (function == nullptr) return std::nullopt;
  std::array<char, 400> text{};
  RegardMessage message{sizeof(message), text.data(), text.size() - 1};
  const RegardStatus status = function(arguments..., &message);
  if (status == REGARD_OK) return std::nullopt;
  return Failure{status, text[0] == '\0' ? concat("it gave status ", status, " and no reason")
                                         : printable(text.data())};
}

/// `kind` and `name` say who failed: "backend", "acme".
inline void throw_if(const std::optional<Failure>& failure, std::string_view kind,
                     std::string_view name) {
  if (!failure) return;
  if (failure->status == REGARD_OUT_OF_MEMORY) throw std::bad_alloc();
  fail<DeviceError>(kind, " '", name, "' failed: ", failure->why);
}

}  // namespace regard::plugins
