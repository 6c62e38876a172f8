// A result's error against the float64 reference, on a sample of its rows.
#pragma once

#include "measure/inputs.hpp"

namespace regard::measuring {

struct Accuracy {
  double error = 0;
  int rows = 0;
};

/// The relative error that the contract allows on unit-normal inputs.
double tolerance(DType dtype);

/// `host` holds the inputs and the result. The first and last rows are always in the sample.
Accuracy sample_accuracy(const InputLayout& layout, const Arguments& host);

}  // namespace regard::measuring
