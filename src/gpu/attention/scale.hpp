// The softmax folds the scale into its exponential, in base 2.
#pragma once

#include <cmath>
#include <numbers>

namespace regard::gpu {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

inline float scale_log2(double scale) { return static_cast<float>(scale * std::numbers::log2e); }

/// That needs a positive scale. A kernel applies any other to the scores first.
inline bool is_plain_scale(double scale) { return scale > 0 && std::isnormal(scale_log2(scale)); }

}  // namespace regard::gpu
