// A result's error against the float64 reference, on a sample of its rows.
#pragma once

#include "measure/inputs.hpp"

namespace regard::measuring {

struct Accuracy {
  double error = 0;
  int rows = 0;
};

/// The relative error that the contract allows on unit-normal inputs.
constexpr double tolerance(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return 5e-3;
    case DType::float16:
      return 1e-3;
    default:
      return 1e-5;
  }
}

/// `host` holds the inputs and the result. The first and last rows are always in the sample.
Accuracy sample_accuracy(const InputLayout& layout, const Arguments& host);

}  // namespace regard::measuring
