// Rounding of counts that are not negative.
#pragma once

#include <type_traits>

namespace regard {

template <class Integer>
constexpr Integer divide_up(Integer count, std::type_identity_t<Integer> step) {
  return (count + step - 1) / step;
}

template <class Integer>
constexpr Integer round_up(Integer count, std::type_identity_t<Integer> step) {
  return divide_up(count, step) * step;
}

}  // namespace regard
