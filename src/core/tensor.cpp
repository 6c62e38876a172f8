#include "regard/tensor.hpp"

#include <algorithm>
#include <limits>
#include <ostream>
#include <utility>

#include "core/text.hpp"

namespace regard {
namespace {

constexpr std::array<std::string_view, 9> kDTypeNames{"float64",  "float32",     "float16",
                                                      "bfloat16", "float8_e4m3", "float8_e5m2",
                                                      "int32",    "int64",       "bool"};

constexpr std::array<std::pair<std::string_view, DType>, 10> kDTypeAliases{{
    {"fp32", DType::float32},
    {"fp16", DType::float16},
    {"half", DType::float16},
    {"bf16", DType::bfloat16},
    {"fp8", DType::float8_e4m3},
    {"e4m3", DType::float8_e4m3},
    {"fp8_e4m3", DType::float8_e4m3},
    {"float8_e4m3fn", DType::float8_e4m3},
    {"e5m2", DType::float8_e5m2},
    {"fp8_e5m2", DType::float8_e5m2},
}};

}  // namespace

std::string_view name_of(DType dtype) { return kDTypeNames.at(static_cast<std::size_t>(dtype)); }

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

DType parse_dtype(std::string_view name, std::string_view argument) {
  for (std::size_t index = 0; index < kDTypeNames.size(); ++index) {
    if (kDTypeNames[index] == name) return static_cast<DType>(index);
  }
  for (const auto& [alias, dtype] : kDTypeAliases) {
    if (alias == name) return dtype;
  }
  fail(argument, " is '", name, "'; known dtypes: ", join(kDTypeNames));
}

TensorView TensorView::contiguous(const void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) fail("shape has ", shape.size(), " axes; the most is ", kMaxRank);
  TensorView view{.dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  return view.contiguous_at(const_cast<void*>(data));
}

TensorView TensorView::contiguous_at(void* address) const {
  TensorView view = *this;
  view.data = address;
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= shape[axis];
  }
  return view;
}

std::int64_t TensorView::elements() const {
  std::int64_t count = *this ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (__builtin_mul_overflow(count, shape[axis], &count)) {
      count = std::numeric_limits<std::int64_t>::max();
    }
  }
  return count;
}

}  // namespace regard
