// One pass over the candidates.
#pragma once

#include <memory>
#include <span>

#include "select/names.hpp"
#include "select/question.hpp"

namespace regard::selecting {

struct Answer {
  std::shared_ptr<const Selection> selection;
  const Backend* backend = nullptr;  // Null if none fits.
};

/// `declined` holds the backends that fit, but have failed to plan.
Answer walk(Backends known, const Question& question, std::span<const Rejection> declined = {});

}  // namespace regard::selecting
