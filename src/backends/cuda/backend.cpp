// The constant fallback on NVIDIA GPUs: every feature, in every layout, from SM 7.5.
#include "backends/cuda/backend.hpp"

#include "backends/cuda/launch.hpp"
#include "backends/cuda/tiles.hpp"

namespace regard::cuda {
namespace {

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

std::shared_ptr<const Backend> make_backend() { return std::make_shared<CudaBackend>(); }

}  // namespace regard::cuda
