// Building messages.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "regard/errors.hpp"
#include "regard/tensor.hpp"

namespace regard {

/// A stream that throws if it runs out of memory. A plain one would cut its text short.
inline std::ostringstream text_stream() {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);
  return text;
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text = text_stream();
  (text << ... << parts);
  return text.str();
}

template <class Error = InvalidArgument, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

/// "a, b, c", each item passed through `show`; "none" for no items.
template <class Items, class Show>
std::string join(const Items& items, Show show) {
  std::ostringstream text = text_stream();
  std::string_view separator;
  for (const auto& item : items) {
    text << separator << show(item);
    separator = ", ";
  }
  return separator.empty() ? "none" : text.str();
}

template <class Items>
std::string join(const Items& items) {
  return join(items, [](const auto& item) { return item; });
}

/// Text from a file or a plugin, cut short and with all but printable ASCII replaced.
std::string printable(std::string_view text);

/// Throws unless `name` can stand in a flag, a variable and a profile. `what` is "a backend".
void require_identifier(std::string_view what, std::string_view name);

/// "[2, 128, 8, 64]"
std::string shape_of(const TensorView& tensor);

}  // namespace regard
