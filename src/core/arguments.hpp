// Checks of one array argument, shared by attention, write_kv and merge.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "regard/capabilities.hpp"
#include "regard/request.hpp"
#include "regard/tensor.hpp"

namespace regard {

inline constexpr EnumSet<DType> kRealDTypes{DType::float64, DType::float32, DType::float16,
                                            DType::bfloat16};
inline constexpr EnumSet<DType> kIndexDTypes{DType::int32, DType::int64};

/// A real dtype and the fp8 ones: what a cache may hold beside it.
constexpr EnumSet<DType> cache_dtypes(DType real) {
  return {real, DType::float8_e4m3, DType::float8_e5m2};
}

/// An array and the name that errors call it by. Each check returns it, so that checks chain.
class Argument {
 public:
  static constexpr std::int64_t kAny = -1;

  /// Throws if the array is absent or malformed.
  Argument(std::string_view name, const TensorView& tensor);

  const Argument& on(Device device) const;
  const Argument& of(EnumSet<DType> dtypes) const;

  /// `meaning` spells the axes: "[batch + 1]".
  const Argument& shaped(std::initializer_list<std::int64_t> shape, std::string_view meaning) const;
  const Argument& shaped_as(const TensorView& other, std::string_view meaning) const;

  /// `what` names the things along the axis: "tokens". A negative axis counts from the end.
  const Argument& at_most(int axis, std::int64_t limit, std::string_view what) const;

  /// For [..., tokens, heads, size]. A fourth axis counts sequences, or if `paged`, blocks.
  const Argument& rows_within_limits(bool paged = false) const;

  /// For outputs: no two elements at one address.
  const Argument& writable() const;
  const Argument& apart_from(std::string_view other_name, const TensorView& other) const;

 private:
  std::string_view name_;
  const TensorView& tensor_;
};

/// For a number that kernels hold in float32, and may divide by.
void require_positive(std::string_view name, double value);

/// Checks a scale, and gives its array, if any, the shape [kv_heads].
KvScale checked_scale(std::string_view name, const KvScale& scale, std::int64_t kv_heads,
                      Device device);

}  // namespace regard
