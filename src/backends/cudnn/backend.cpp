// cuDNN's fused attention. The declaration is in every build, so that any machine can select for
// a described GPU.
#include "backends/cudnn/backend.hpp"

#include "backends/cudnn/graph.hpp"
#include "backends/cudnn/graph_key.hpp"
#include "backends/cudnn/library.hpp"
#include "backends/cudnn/plan.hpp"
#include "core/text.hpp"
#include "regard/cudnn.hpp"

namespace regard::cudnn {
namespace {

constexpr bool kCompiledIn = REGARD_WITH_CUDNN != 0;
constexpr std::string_view kName = "cudnn";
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
};

}  // namespace

std::shared_ptr<const Backend> make_backend() { return std::make_shared<CudnnBackend>(); }

void warm(const Tensors& tensors, const Options& options, std::int64_t max_batch) {
  if (max_batch < 1 || max_batch > kMostSlots) {
    fail("max_batch is ", max_batch, "; it must be 1 to ", kMostSlots);
  }
  if (!options.backend.empty() && Registry::global().find(options.backend).name() != kName) {
    fail("backend is '", options.backend, "'; only '", kName, "' has plans to warm");
  }
  if (options.validate) fail("validate is true, but warming reads no array");
  Request request = make_request(tensors, options);
  if (tensors.q.elements() == 0 || tensors.k.elements() == 0) {
    fail("q and k have shapes ", shape_of(tensors.q), " and ", shape_of(tensors.k),
         "; warming needs at least one query and one key");
  }
  // These plans are never run, so their index arrays need not match their size.
  for (std::int64_t size = 1; size <= max_batch; size = bucket(size) + 1) {
    request.batch.size = size;
    Registry::global().plan(request, platform(tensors.q.device), {.backend = std::string(kName)});
  }
}

std::int64_t plans_built() {
  if constexpr (kCompiledIn) {
    return graphs_built();
  } else {
    return 0;
  }
}

}  // namespace regard::cudnn
