#include "core/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/strides.hpp"
#include "core/text.hpp"
#include "regard/limits.hpp"

namespace regard {
namespace {

void require_shape(std::string_view name, const TensorView& tensor,
                   std::span<const std::int64_t> shape, std::string_view meaning) {
  const auto fits = [](std::int64_t wanted, std::int64_t given) {
    return wanted == Argument::kAny || wanted == given;
  };
  if (std::ranges::equal(shape, std::span(tensor.shape.data(), tensor.rank), fits)) return;
  const auto show = [](std::int64_t size) { return size == Argument::kAny ? "*" : concat(size); };
  fail(name, " has shape ", shape_of(tensor), "; expected ", meaning, ", here [",
       shape.empty() ? "" : join(shape, show), ']');
}

}  // namespace

Argument::Argument(std::string_view name, const TensorView& tensor) : name_(name), tensor_(tensor) {
  if (!tensor) fail(name, " is required");
  if (tensor.rank < 0 || tensor.rank > TensorView::kMaxRank) {
    fail(name, " has ", tensor.rank, " axes; the most is ", TensorView::kMaxRank);
  }
  double elements = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0) fail(name, " has shape ", shape_of(tensor), ", which is negative");
    elements *= static_cast<double>(std::max<std::int64_t>(tensor.shape[axis], 1));
  }
  if (elements > static_cast<double>(kMaxElements)) {
    fail(name, " has shape ", shape_of(tensor), "; the limit is ", kMaxElements, " elements");
  }
  if (tensor.data == nullptr && tensor.elements() != 0) {
    fail(name, " has shape ", shape_of(tensor), " but a null pointer");
  }
}

const Argument& Argument::on(Device device) const {
  if (tensor_.device != device) {
    fail(name_, " is on ", tensor_.device, "; expected ", device, ", where the other arrays are");
  }
  // A GPU faults on an element that is not aligned to its own size.
  if (device.type != DeviceType::cpu && address_of(tensor_) % size_of(tensor_.dtype) != 0) {
    fail(name_, " is at ", tensor_.data, ", which is not aligned for ", tensor_.dtype);
  }
  return *this;
}

const Argument& Argument::of(EnumSet<DType> dtypes) const {
  if (!dtypes.contains(tensor_.dtype)) {
    const std::vector<DType> allowed = dtypes.members();
    fail<InvalidType>(name_, " has dtype ", tensor_.dtype, "; expected ",
                      allowed.size() > 1 ? "one of " : "", join(allowed));
  }
  return *this;
}

const Argument& Argument::shaped(std::initializer_list<std::int64_t> shape,
                                 std::string_view meaning) const {
  require_shape(name_, tensor_, shape, meaning);
  return *this;
}

const Argument& Argument::shaped_as(const TensorView& other, std::string_view meaning) const {
  require_shape(name_, tensor_, std::span(other.shape.data(), other.rank), meaning);
  return *this;
}

const Argument& Argument::at_most(int axis, std::int64_t limit, std::string_view what) const {
  if (tensor_.shape[axis < 0 ? tensor_.rank + axis : axis] > limit) {
    fail(name_, " has shape ", shape_of(tensor_), "; the limit is ", limit, ' ', what);
  }
  return *this;
}

const Argument& Argument::rows_within_limits(bool paged) const {
  at_most(-3, kMaxTokens, "tokens").at_most(-2, kMaxHeads, "heads");
  if (tensor_.rank < 4) return *this;
  return paged ? at_most(0, kMaxBlocks, "blocks") : at_most(0, kMaxSequences, "sequences");
}

const Argument& Argument::writable() const {
  if (may_repeat_addresses(tensor_)) {
    fail(name_, " has shape ", shape_of(tensor_), " and strides [",
         join(std::span(tensor_.strides.data(), tensor_.rank)),
         "], so its elements overlap; it cannot be written");
  }
  return *this;
}

const Argument& Argument::apart_from(std::string_view other_name, const TensorView& other) const {
  if (may_overlap(tensor_, other)) {
    fail(name_, " shares memory with ", other_name, ", which writing it would destroy");
  }
  return *this;
}

void require_positive(std::string_view name, double value) {
  if (value < 0 || !std::isnormal(static_cast<float>(value))) {
    fail(name, " is ", value, "; it must be positive and finite in float32");
  }
}

KvScale checked_scale(std::string_view name, const KvScale& scale, std::int64_t kv_heads,
                      Device device) {
  require_positive(name, scale.value);
  KvScale checked = scale;
  if (!scale.per_head) return checked;
  const Argument argument(name, scale.per_head);
  argument.on(device).of(kRealDTypes);
  if (scale.per_head.rank <= 1 && scale.per_head.elements() == 1) {
    checked.per_head.rank = 1;
    checked.per_head.shape = {kv_heads};
    checked.per_head.strides = {};
  } else {
    argument.shaped({kv_heads}, "a number or [kv_heads]");
  }
  return checked;
}

}  // namespace regard
