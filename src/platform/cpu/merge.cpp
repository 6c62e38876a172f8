#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "core/parallel.hpp"
#include "core/scalar.hpp"
#include "platform/cpu/operations.hpp"

namespace regard {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// `weights` has room for one number a part.
void merge_row(const Merge& merge, std::int64_t i, std::int64_t j, std::int64_t k,
               std::span<double> weights) {
  const auto& [parts, result] = merge;
  double largest = std::numeric_limits<double>::lowest();
  for (const Partial& part : parts) largest = std::max(largest, real_at(part.lse, i, j, k));
  double sum = 0;
  for (std::size_t n = 0; n < parts.size(); ++n) {
    sum += weights[n] = std::exp(real_at(parts[n].lse, i, j, k) - largest);
  }
  store_real(result.lse.at(i, j, k), DType::float32,
             sum == 0 ? -kInfinity : largest + std::log(sum));
  for (std::int64_t c = 0; c < result.out.shape[3]; ++c) {
    double mixed = 0;
    for (std::size_t n = 0; n < parts.size(); ++n) {
      if (weights[n] != 0) mixed += weights[n] / sum * real_at(parts[n].out, i, j, k, c);
    }
    store_real(result.out.at(i, j, k, c), result.out.dtype, mixed);
  }
}

}  // namespace

void merge_on_cpu(const Merge& merge) {
  const TensorView::Extents& shape = merge.result.out.shape;
  PerThread<double> scratch(merge.parts.size());
#pragma omp parallel if (merge.result.out.elements() > kParallelElements)
  {
    const std::span<double> weights = scratch.own();
#pragma omp for collapse(3)
    for (std::int64_t i = 0; i < shape[0]; ++i) {
      for (std::int64_t j = 0; j < shape[1]; ++j) {
        for (std::int64_t k = 0; k < shape[2]; ++k) merge_row(merge, i, j, k, weights);
      }
    }
  }
}

}  // namespace regard
