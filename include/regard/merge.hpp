// Joining attention over disjoint sets of keys.
#pragma once

#include <vector>

#include "regard/tensor.hpp"

namespace regard {

/// `out` is `[..., size]` with up to four axes, and `lse` is float32 `[...]`.
struct Partial {
  TensorView out{};
  TensorView lse{};
};

/// A platform receives each `out` with four axes and each `lse` with three.
struct Merge {
  std::vector<Partial> parts{};
  Partial result{};  // Shares no memory with the parts.
};

/// A part whose log-sum-exp is -inf adds nothing, whatever its `out` holds.
void merge(const Merge& merge, Stream stream = nullptr);

}  // namespace regard
