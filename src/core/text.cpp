#include "core/text.hpp"

#include <algorithm>
#include <span>

namespace regard {

std::string shape_of(const TensorView& tensor) {
  if (tensor.rank <= 0) return "[]";
  return concat('[', join(std::span(tensor.shape.data(), tensor.rank)), ']');
}

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 400;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(shown, [](char byte) { return byte < ' ' || byte > '~'; }, '?');
  return text.size() > kLongest ? shown + "..." : shown;
}

void require_identifier(std::string_view what, std::string_view name) {
  constexpr std::size_t kLongest = 64;
  constexpr std::string_view kAllowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  if (name.empty()) fail(what, " has no name");
  if (name.size() > kLongest || name.find_first_not_of(kAllowed) != std::string_view::npos) {
    fail(what, " is named '", printable(name), "'; a name is up to ", kLongest,
         " letters, digits and underscores");
  }
}

}  // namespace regard
