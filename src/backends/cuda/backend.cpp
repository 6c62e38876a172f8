// The constant fallback on NVIDIA GPUs: every feature, in every layout, from SM 7.5.
#include "backends/cuda/backend.hpp"

#include "backends/cuda/costs.hpp"
#include "backends/cuda/tiles.hpp"

namespace regard::cuda {
namespace {

gpu::Fit fit(const gpu::Variant& variant, const Request& request, const DeviceInfo& device) {
  const Config& config = request.config;
  const int per_chunk = 16 / static_cast<int>(size_of(config.dtype));
  const bool aligned = device.compute_capability >= 80 && !config.unaligned &&
                       config.head_size % per_chunk == 0 && config.value_size % per_chunk == 0;
  const bool halves = aligned && size_of(config.dtype) == 2;
  const bool split = aligned && config.dtype == DType::float32 &&
                     config.kv_cache_dtype == config.dtype && config.head_size <= kLargestSplitHead;
  const Kind kind =
      variant.kernel < kShapes.size() ? kShapes.at(variant.kernel).kind : Kind::floats;
  if (kind == Kind::floats ? halves || split : kind == Kind::split ? !split : !halves)
    return gpu::Fit::no;
  return is_fp8(config.kv_cache_dtype) ? gpu::Fit::with_slow_loads : gpu::Fit::yes;
}

gpu::Menu make_menu() {
  const Capabilities capabilities{
      .device = DeviceType::cuda,
      .compute_capabilities = {.least = 75, .most = Sizes::kUnbounded},
      .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                     AttnType::encoder_decoder},
      .kv_cache_dtypes = {DType::float8_e4m3, DType::float8_e5m2},
      .head_sizes = Sizes::any().up_to(kMaxHeadSize),
      .block_sizes = Sizes::any(),
  };
  gpu::Menu all{"cuda", capabilities, kBackendCosts, kTileCosts, fit};
  if constexpr (REGARD_WITH_CUDA != 0) all.make_plan = make_plan;
  for (const TileShape& shape : kShapes) {
    constexpr std::array kKinds{"lean", "general", "wide", "split"};
    all.add(kKinds.at(static_cast<std::size_t>(shape.kind)), "", all.variants.size(), shape.tile());
  }
  all.add("floats", "", kShapes.size(), kFloatShape.tile());
  return all;
}

}  // namespace

const gpu::Menu& menu() {
  static const auto* const all = new gpu::Menu(make_menu());  // Plans may outlive statics.
  return *all;
}

}  // namespace regard::cuda
