// The entry points, and the one place that registers the built-in backends.
#include "regard/attention.hpp"

#include "backends/cpu/backend.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/cudnn/backend.hpp"
#include "backends/hopper/backend.hpp"
#include "backends/reference/backend.hpp"
#include "core/indices.hpp"
#include "plugin/loader.hpp"

namespace regard {

Registry& Registry::global() {
  // Never destroyed: other threads may still be selecting when the process exits.
  static Registry* const registry = [] {
    auto built_in = std::make_unique<Registry>();
    built_in->add(gpu::make_backend(hopper::menu()));
    built_in->add(cudnn::make_backend());
    built_in->add(gpu::make_backend(cuda::menu()));
    built_in->add(cpu::make_backend());
    built_in->add(reference::make_backend());
    plugins::load_listed(*built_in);
    return built_in.release();
  }();
  return *registry;
}

Plugin load_plugin(const std::filesystem::path& path) {
  return plugins::load(path, Registry::global());
}

std::shared_ptr<const Selection> select(const Config& config, const Platform& platform,
                                        const SelectOptions& options) {
  return Registry::global().select(config, platform, options);
}

std::unique_ptr<Plan> plan(const Tensors& tensors, const Options& options, Stream stream) {
  const Request request = make_request(tensors, options);
  check_indices(request, stream);
  return Registry::global().plan(request, platform(tensors.q.device), {.backend = options.backend});
}

void attention(const Tensors& tensors, const Options& options, Stream stream) {
  const Platform& device = platform(tensors.q.device);
  const std::unique_ptr<Plan> planned =
      Registry::global().plan(make_request(tensors, options), device, {.backend = options.backend});
  const std::size_t bytes = planned->least_workspace_bytes();
  const Buffer workspace = bytes == 0 ? Buffer() : device.allocate(bytes);
  planned->run(tensors, {stream, workspace.get(), bytes});
}

}  // namespace regard
