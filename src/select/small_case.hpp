// A small call of the same kind as a real one, with the rows that libraries get wrong.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <random>
#include <vector>

#include "regard/request.hpp"

namespace regard::selecting {

/// What may decide which of a library's kernels a request gets.
struct Kind {
  struct Side {
    Layout layout;
    bool offsets;
    bool starts;
    bool lengths;

    bool indexed() const { return offsets || starts || lengths; }
    bool operator==(const Side&) const = default;
  };

  Config config;
  Side queries;
  Side keys;
  bool one_query;
  bool same_tokens;  // Without index arrays: whether there are as many queries as keys.
  Window window;     // Each side that is bounded is a short one.
  DType mask;

  static Kind of(const Request& request);
  bool operator==(const Kind&) const = default;
};

/// Where the kind allows, a sequence has no keys, or fewer keys than queries. Padding, unused slots
/// and the blocks behind a window hold NaN. Of the options, it has those that libraries serve.
class SmallCase {
 public:
  explicit SmallCase(const Kind& kind);

  /// On the host. The results hold NaN.
  Tensors tensors;
  Options options;

 private:
  static constexpr int kSequences = 4;
  using Lengths = std::array<std::int64_t, kSequences>;

  struct Placed {
    Sequences side;
    std::int64_t longest;
  };

  TensorView of_nan(DType dtype, std::initializer_list<std::int64_t> shape);
  TensorView indices(const std::vector<std::int64_t>& values);
  Placed place(const Kind::Side& side, const Lengths& lengths);
  TensorView unpaged(const Sequences& side, DType dtype, int heads, int size);
  TensorView paged(const Sequences& queries, const Sequences& keys, const Config& config, int size);
  void fill(std::byte* first, DType dtype, std::int64_t count);

  std::int64_t batch_;
  std::deque<std::vector<std::byte>> memory_;
  std::mt19937_64 random_{kSequences};
};

}  // namespace regard::selecting
