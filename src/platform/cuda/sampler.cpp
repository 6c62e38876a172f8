#include "platform/cuda/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>

#include "platform/cuda/handles.hpp"
#include "platform/cuda/weights.hpp"

namespace regard::gpu {
namespace {

constexpr std::size_t kWeightBytes = std::size_t{192} << 20U;  // Four times an H100's L2 cache.
constexpr double kMostLayers = 8;
constexpr double kSampleSeconds = 40e-3;  // A sample of long calls has fewer layers.

// The host queues a sample while the GPU reads the weights a few times, so that it is never waited
// for. Calls that are not in a graph need a longer lead.
constexpr double kReadSeconds = 50e-6;
constexpr double kMostLead = 64;

/// Layers with the call, less the same layers without it.
class LayerSampler {
 public:
  LayerSampler(const Platform& gpu, const LayerCall& call)
      : device_(gpu.info().device),
        cores_(gpu.info().cores),
        call_(call),
        layers_(
            static_cast<int>(std::clamp(kSampleSeconds / call.rough_seconds, 1.0, kMostLayers))),
        weights_(gpu.allocate(kWeightBytes)),
        without_(cudaStreamPerThread, [&] { queue_layers(false); }) {
    check_cuda(cudaMemsetAsync(weights_.get(), 1, kWeightBytes, cudaStreamPerThread),
               "cudaMemsetAsync");
    if (call.capturable) {
      with_.emplace(cudaStreamPerThread, [&] { queue_layers(true); });
    } else {
      lead_ = static_cast<int>(std::min(std::ceil(call.rough_seconds / kReadSeconds), kMostLead));
    }
  }

  double sample() const {
    const CurrentDevice current(device_.index);
    for (int replay = 0; replay < lead_; ++replay) without_.replay(cudaStreamPerThread);
    start_.record(cudaStreamPerThread);
    without_.replay(cudaStreamPerThread);
    middle_.record(cudaStreamPerThread);
    if (with_) {
      with_->replay(cudaStreamPerThread);
    } else {
      queue_layers(true);
    }
    end_.record(cudaStreamPerThread);
    const double with_calls = end_.seconds_since(middle_);
    return (with_calls - middle_.seconds_since(start_)) / layers_;
  }

 private:
  void queue_layers(bool attend) const {
    for (int layer = 0; layer < layers_; ++layer) {
      launch_rest_of_layer(weights_.get(), kWeightBytes, cores_, cudaStreamPerThread);
      if (attend) call_.run(layer, cudaStreamPerThread);
    }
  }

  Device device_;
  int cores_;
  LayerCall call_;
  int layers_;
  int lead_ = 1;
  Buffer weights_;
  Graph without_;
  std::optional<Graph> with_;
  Event start_;
  Event middle_;
  Event end_;
};

}  // namespace

Sampler make_sampler(const Platform& gpu, const LayerCall& call) {
  const CurrentDevice current(gpu.info().device.index);
  load_rest_of_layer();
  return [sampler = std::make_shared<LayerSampler>(gpu, call)] { return sampler->sample(); };
}

}  // namespace regard::gpu
