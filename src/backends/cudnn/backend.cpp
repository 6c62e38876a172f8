// cuDNN's fused attention. The declaration is in every build, so that any machine can select for
// a described GPU.
#include "backends/cudnn/backend.hpp"

#include "backends/cudnn/graph.hpp"
#include "backends/cudnn/library.hpp"
#include "backends/cudnn/plan.hpp"
#include "core/devices.hpp"
#include "core/text.hpp"
#include "regard/cudnn.hpp"

namespace regard::cudnn {
namespace {

constexpr bool kCompiledIn = REGARD_WITH_CUDNN != 0;
constexpr std::string_view kNotCompiledIn =
    "this build of Regard was made without cuDNN's headers; install nvidia-cudnn-frontend and "
    "nvidia-cudnn-cu13 (or -cu12), and build it again";

constexpr Capabilities kCapabilities{
    .device = DeviceType::cuda,
    .compute_capabilities = {.least = 80, .most = Sizes::kUnbounded},
    .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                   AttnType::encoder_decoder},
    .dtypes = {DType::float16, DType::bfloat16},
    .head_sizes = Sizes::multiples_of(8).up_to(256),
    .features = {Feature::causal_override, Feature::window, Feature::mask, Feature::padding,
                 Feature::lse},
};

class CudnnBackend final : public Backend {
 public:
  std::string_view name() const override { return kName; }
  Capabilities capabilities() const override { return kCapabilities; }

  std::string_view package() const override { return "nvidia-cudnn-cu13 (or -cu12)"; }

  std::string version() const override {
    return kCompiledIn && library().handle != nullptr ? version_text(library().version) : "";
  }

  std::optional<std::string> unavailable(const DeviceInfo& device) const override {
    if (!kCompiledIn) return std::string(kNotCompiledIn);
    const Library& found = library();
    if (found.handle == nullptr) return found.failure;
    return version_fault(found.version, device.compute_capability);
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& device) const override {
    if constexpr (kCompiledIn) {
      return make_plan(request, device);
    } else {
      fail<Declined>(kNotCompiledIn);
    }
  }

  bool needs_trial(const DeviceInfo& device) const override { return is_untried(device); }
};

}  // namespace

std::shared_ptr<const Backend> make_backend() { return std::make_shared<CudnnBackend>(); }

std::int64_t plans_built() {
  if constexpr (kCompiledIn) {
    return graphs_built();
  } else {
    return 0;
  }
}

}  // namespace regard::cudnn
