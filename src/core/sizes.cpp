#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "core/text.hpp"
#include "regard/capabilities.hpp"

namespace regard {
namespace {

std::optional<int> if_member(const Sizes& sizes, std::int64_t size) {
  const bool member = size <= sizes.most && sizes.contains(static_cast<int>(size));
  return member ? std::optional<int>(size) : std::nullopt;
}

std::string powers_in_words(const Sizes& sizes, int first) {
  if (sizes.most == Sizes::kUnbounded) return concat("powers of two from ", first);
  std::vector<std::int64_t> members;
  for (std::int64_t size = first; size <= sizes.most; size *= 2) members.push_back(size);
  return join(members);
}

}  // namespace

std::optional<int> Sizes::first_from(int size) const {
  const std::uint64_t multiple = (std::int64_t{std::max(size, least)} + step - 1) / step * step;
  return if_member(*this, only_powers_of_two ? std::bit_ceil(multiple) : multiple);
}

std::optional<int> Sizes::last_up_to(int size) const {
  const std::uint64_t multiple = std::max(std::min(size, most), 0) / step * step;
  return if_member(*this, only_powers_of_two ? std::bit_floor(multiple) : multiple);
}

std::string to_string(const Sizes& sizes) {
  const std::optional<int> first = sizes.first_from(1);
  if (!first) return "none";
  if (first == sizes.last_up_to(Sizes::kUnbounded)) return std::to_string(*first);
  if (sizes.only_powers_of_two) return powers_in_words(sizes, *first);
  const bool bounded = sizes.most != Sizes::kUnbounded;
  if (sizes.step == 1) {
    if (bounded) return concat(sizes.least, " to ", sizes.most);
    return sizes.least == 1 ? "any" : concat(sizes.least, " and up");
  }
  return concat("multiples of ", sizes.step,
                sizes.least > sizes.step ? concat(" from ", sizes.least) : "",
                bounded ? concat(" up to ", sizes.most) : "");
}

}  // namespace regard
