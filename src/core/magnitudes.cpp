#include "core/magnitudes.hpp"

#include <cmath>

#include "core/scalar.hpp"
#include "core/score_terms.hpp"
#include "core/text.hpp"

namespace regard {
namespace {

/// A dot product of float16 rows is under 2^42 and a distance under 2^30, so a score stays under
/// 2^103. Adding that to a mask's lowest float still rounds to a finite number.
constexpr double kLargestFactor = 0x1p60;

bool on_host(const TensorView& array) { return array && array.device.type == DeviceType::cpu; }

/// An entry that is no valid scale is left to `check_indices`, which names it.
double known_scale(const KvScale& scale, int kv_head) {
  const double entry = on_host(scale.per_head) ? real_at(scale.per_head, kv_head) : 1;
  return entry > 0 && std::isnormal(static_cast<float>(entry)) ? scale.value * entry : scale.value;
}

std::string too_far(std::string_view name, double value, double least) {
  return concat(name, " is ", value, "; in float32 its magnitude must be ", least, " to ",
                kLargestFactor);
}

}  // namespace

std::optional<std::string> beyond_float32(const Request& request) {
  const Batch& batch = request.batch;
  const bool per_head = on_host(batch.k_scale.per_head) || on_host(batch.v_scale.per_head);
  for (int kv_head = 0; kv_head < (per_head ? request.config.num_kv_heads : 1); ++kv_head) {
    const double k_scale = known_scale(batch.k_scale, kv_head);
    if (const double scale = batch.scale * k_scale; std::abs(scale) > kLargestFactor) {
      return too_far(k_scale == 1 ? "scale" : "scale times k_scale", scale, 0);
    }
    // It is divided by a sum of weights, and the quotient must not become subnormal.
    const double v_scale = known_scale(batch.v_scale, kv_head);
    if (v_scale < 1 / kLargestFactor || v_scale > kLargestFactor) {
      return too_far("v_scale", v_scale, 1 / kLargestFactor);
    }
  }
  const TensorView& slopes = batch.alibi_slopes;
  for (std::int64_t n = 0; on_host(slopes) && n < slopes.elements(); ++n) {
    const std::int64_t sequence = n / request.config.num_heads;
    const std::int64_t head = n % request.config.num_heads;
    if (const double slope = alibi_slope(batch, sequence, head); std::abs(slope) > kLargestFactor) {
      const std::string row = slopes.rank == 1 ? "" : concat(sequence, ", ");
      return too_far(concat("alibi_slopes[", row, head, ']'), slope, 0);
    }
  }
  return std::nullopt;
}

}  // namespace regard
