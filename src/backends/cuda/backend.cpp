// The constant fallback on NVIDIA GPUs: every feature, in every layout, from SM 7.5.
#include "backends/cuda/backend.hpp"

#include "backends/cuda/costs.hpp"
#include "backends/cuda/tiles.hpp"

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
  gpu::Menu all{.variants = {}, .costs = kBackendCosts, .fitted = kTileCosts, .fit = fit};
  for (const TileShape& shape : kShapes) {
    all.add(shape.kind == Kind::lean ? "lean" : "general", "", all.variants.size(), shape.tile());
  }
  all.add("floats", "", kShapes.size(), kFloatShape.tile());
  return all;
}

class CudaBackend final : public Backend {
 public:
  std::string_view name() const override { return "cuda"; }

  Capabilities capabilities() const override {
    return {
        .device = DeviceType::cuda,
        .compute_capabilities = {.least = 75, .most = Sizes::kUnbounded},
        .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                       AttnType::encoder_decoder},
        .kv_cache_dtypes = {DType::float8_e4m3, DType::float8_e5m2},
        .block_sizes = Sizes::any(),
        .features = menu().features(),
    };
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& device) const override {
    if constexpr (REGARD_WITH_CUDA != 0) {
      return make_plan(request, device, gpu::choose(menu(), request, device));
    } else {
      throw Declined("this build of Regard has no GPU backends");
    }
  }
};

}  // namespace

const gpu::Menu& menu() {
  static const auto* const all = new gpu::Menu(make_menu());  // Plans may outlive statics.
  return *all;
}

std::shared_ptr<const Backend> make_backend() { return std::make_shared<CudaBackend>(); }

}  // namespace regard::cuda
