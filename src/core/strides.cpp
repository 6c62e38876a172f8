#include "core/strides.hpp"

#include <algorithm>
#include <cstdlib>

namespace regard {
namespace {

/// The footprint without the axes whose byte stride is a multiple of `period`; 0 keeps them all.
Footprint footprint_within(const TensorView& tensor, std::int64_t period) {
  Footprint bytes{0, size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const std::int64_t stride = tensor.strides[axis] * size_of(tensor.dtype);
    if (period != 0 && stride % period == 0) continue;
    (stride < 0 ? bytes.begin : bytes.end) += stride * (tensor.shape[axis] - 1);
  }
  return bytes;
}

/// Slices of one fused buffer interleave: they keep to their own part of each period.
bool interleave(const TensorView& a, const TensorView& b, std::int64_t period) {
  const Footprint first = footprint_within(a, period);
  const Footprint second = footprint_within(b, period);
  const std::int64_t distance = address_of(b) + second.begin - address_of(a) - first.begin;
  const std::int64_t phase = (distance % period + period) % period;
  return phase >= first.end - first.begin && phase + second.end - second.begin <= period;
}

}  // namespace

Footprint footprint(const TensorView& tensor) {
  return tensor.elements() == 0 ? Footprint{} : footprint_within(tensor, 0);
}

TensorView with_rank(const TensorView& tensor, int rank) {
  if (!tensor) return tensor;
  TensorView wider = tensor;
  wider.rank = rank;
  for (int axis = 0; axis < rank; ++axis) {
    const int from = axis - (rank - tensor.rank);
    wider.shape[axis] = from < 0 ? 1 : tensor.shape[from];
    wider.strides[axis] = from < 0 ? 0 : tensor.strides[from];
  }
  return wider;
}

TensorView without_last_axis(const TensorView& tensor) {
  TensorView narrower = tensor;
  --narrower.rank;
  narrower.shape[narrower.rank] = narrower.strides[narrower.rank] = 0;
  return narrower;
}

bool has_aligned_rows(const TensorView& tensor) {
  constexpr int kAlignment = 16;
  if (tensor.elements() == 0) return true;
  const int last = tensor.rank - 1;
  if (address_of(tensor) % kAlignment != 0) return false;
  if (tensor.shape[last] > 1 && tensor.strides[last] != 1) return false;
  for (int axis = 0; axis < last; ++axis) {
    const std::int64_t stride = tensor.strides[axis] * size_of(tensor.dtype);
    if (tensor.shape[axis] > 1 && (stride < 0 || stride % kAlignment != 0)) return false;
  }
  return true;
}

bool may_repeat_addresses(const TensorView& tensor) {
  if (tensor.elements() == 0) return false;
  // Addresses are distinct if each axis steps over all that the axes of smaller stride reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const std::int64_t stride = std::abs(tensor.strides[axis]);
    std::int64_t reach = 0;
    for (int inner = 0; inner < tensor.rank; ++inner) {
      const std::int64_t inner_stride = std::abs(tensor.strides[inner]);
      if (inner != axis && inner_stride <= stride)
        reach += inner_stride * (tensor.shape[inner] - 1);
    }
    if (tensor.shape[axis] > 1 && stride <= reach) return true;
  }
  return false;
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  if (a.elements() == 0 || b.elements() == 0 || a.device != b.device) return false;
  const Footprint first = footprint(a);
  const Footprint second = footprint(b);
  const std::int64_t distance = address_of(b) - address_of(a);
  if (first.end <= distance + second.begin || distance + second.end <= first.begin) return false;
  return std::none_of(a.strides.begin(), a.strides.begin() + a.rank, [&](std::int64_t stride) {
    return stride != 0 && interleave(a, b, std::abs(stride) * size_of(a.dtype));
  });
}

}  // namespace regard
