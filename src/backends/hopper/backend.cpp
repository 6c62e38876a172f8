// wgmma and TMA kernels for SM 9.0. The declaration is in every build, so that any machine can
// select for a described GPU.
#include "backends/hopper/backend.hpp"

#include "backends/hopper/launch.hpp"
#include "backends/hopper/tiles.hpp"

namespace regard::hopper {
namespace {

class HopperBackend final : public Backend {
 public:
  std::string_view name() const override { return "hopper"; }

  Capabilities capabilities() const override {
    return {
        .device = DeviceType::cuda,
        .compute_capabilities = Sizes::exactly(90),
        .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                       AttnType::encoder_decoder},
        .dtypes = {DType::float16, DType::bfloat16},
        .kv_cache_dtypes = {DType::float8_e4m3, DType::float8_e5m2},
        .head_sizes = Sizes::multiples_of(8).up_to(kLargestHead),
        .block_sizes = Sizes::any(),
        .features = menu().features(),
        .latent_head_sizes = Sizes::multiples_of(8).up_to(kLatentShape.head_size),
        .latent_value_sizes = Sizes::multiples_of(8).up_to(kLatentShape.value_size),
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

std::shared_ptr<const Backend> make_backend() { return std::make_shared<HopperBackend>(); }

}  // namespace regard::hopper
