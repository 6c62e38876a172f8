#include "backends/cuda/tiles.hpp"

#include "backends/cuda/costs.hpp"

namespace regard::cuda {
namespace {

gpu::Fit fit(const gpu::Variant& variant, const Request& request, const DeviceInfo& device) {
  const Config& config = request.config;
  const bool tensor_cores = device.compute_capability >= 80 && size_of(config.dtype) == 2 &&
                            !config.unaligned && config.head_size % 8 == 0 &&
                            config.value_size % 8 == 0;
  if (tensor_cores != (variant.kernel < kShapes.size())) return gpu::Fit::no;
  return is_fp8(config.kv_cache_dtype) ? gpu::Fit::with_slow_loads : gpu::Fit::yes;
}

gpu::Menu make_menu() {
  gpu::Menu all{.variants = {}, .costs = kBackendCosts, .fit = fit};
  for (const TileShape& shape : kShapes) {
    all.add(shape.kind == Kind::lean ? "lean" : "general", "", all.variants.size(), shape.tile(),
            false, kTileCosts);
  }
  all.add("floats", "", kShapes.size(), kFloatShape.tile(), false, kTileCosts);
  return all;
}

}  // namespace

const gpu::Menu& menu() {
  static const auto* const all = new gpu::Menu(make_menu());  // Plans may outlive statics.
  return *all;
}

}  // namespace regard::cuda
