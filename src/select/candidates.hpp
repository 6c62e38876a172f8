// Which backends are considered, in what order, and what speaks against each.
#pragma once

#include <string>
#include <vector>

#include "select/names.hpp"
#include "select/question.hpp"

namespace regard::selecting {

struct Candidate {
  const Backend* backend = nullptr;
  Capabilities capabilities{};
  std::vector<Reason> reasons{};  // Empty if it fits.
};

struct Candidates {
  std::vector<Candidate> in_order{};
  std::string profile{};  // The path of the one that gave the order.
  std::vector<std::string> notes{};
};

/// Loads no library: it asks only what is declared, and whether each library is there.
Candidates candidates(Backends known, const Question& question);

}  // namespace regard::selecting
