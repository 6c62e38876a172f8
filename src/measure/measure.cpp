#include "regard/measure.hpp"

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <utility>

#include "measure/accuracy.hpp"
#include "measure/inputs.hpp"
#include "measure/workload.hpp"
#include "regard/attention.hpp"

namespace regard {
namespace measuring {
namespace {

constexpr double kFirstOperations = 2e7;  // Milliseconds on the slowest backend.
constexpr double kMostGrowth = 16;        // From one part to the next.
constexpr double kTimingSeconds = 0.5;
constexpr std::size_t kMostSamples = 15;
// Each layer of a model has its own arrays, so on a GPU the runs take turns on copies of small
// ones.
constexpr std::size_t kBytesInTurn = 200'000'000;
constexpr std::size_t kMostCopies = 4;

/// A workload on a device, planned for one backend.
class Rig {
 public:
  Rig(const Workload& workload, const Platform& device, std::string backend)
      : device_(device), backend_(std::move(backend)), layout_(workload) {
    Buffer memory = allocate_copy();  // First, so that a workload that is too large fails at once.
    host_ = platform(Device{}).allocate(layout_.bytes());
    layout_.fill(host_.get());
    add_layer(std::move(memory));
  }

  std::string description() const { return layers_.front().plan->describe(); }

  /// Of one run by itself.
  double seconds() const {
    return device_.time([&](Stream stream) { run(0, stream); });
  }

  /// `rough` is the time of a run already made. If that was long, warming up was little of it.
  double median_seconds(double rough) {
    if (rough >= kTimingSeconds) return rough;
    while (device_.info().device.type == DeviceType::cuda && layers_.size() < kMostCopies &&
           layers_.size() * layout_.bytes() < kBytesInTurn) {
      add_layer(allocate_copy());
      device_.time([&](Stream stream) { run(layers_.size() - 1, stream); });
    }
    const Sampler sample = device_.sampler({.run = std::bind_front(&Rig::run, this),
                                            .rough_seconds = rough,
                                            .capturable = layers_.front().plan->capturable()});
    const auto end = Clock::now() + std::chrono::duration<double>(kTimingSeconds);
    std::vector<double> samples{sample()};
    while (samples.size() < kMostSamples && Clock::now() < end) samples.push_back(sample());
    std::ranges::sort(samples);
    return samples[(samples.size() - 1) / 2];
  }

  Accuracy accuracy() const {
    const Arguments host = layout_.at(host_.get(), {});
    if (const Layer& first = layers_.front(); first.memory) {
      const TensorView& out = first.tensors.out;
      device_.copy(Direction::to_host, host.tensors.out.data, out.data,
                   out.elements() * size_of(out.dtype), nullptr);
    }
    return sample_accuracy(layout_, host);
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Layer {
    Buffer memory{};  // None on the CPU, which uses the host's block.
    Tensors tensors{};
    std::unique_ptr<Plan> plan{};
    Buffer workspace{};
  };

  Buffer allocate_copy() const {
    return device_.info().device.type == DeviceType::cpu ? Buffer{}
                                                         : device_.allocate(layout_.bytes());
  }

  void add_layer(Buffer memory) {
    if (memory) {
      device_.copy(Direction::to_device, memory.get(), host_.get(), layout_.bytes(), nullptr);
    }
    auto [tensors, options] =
        layout_.call_at(memory ? memory.get() : host_.get(), device_.info().device);
    options.backend = backend_;
    options.vision = false;  // It only steers selection, and gives names other meanings.
    Layer layer{std::move(memory), tensors, plan(tensors, options)};
    if (const std::size_t bytes = layer.plan->workspace_bytes(); bytes != 0) {
      layer.workspace = device_.allocate(bytes);
    }
    device_.time([&](Stream stream) { layer.plan->prepare(stream); });
    layers_.push_back(std::move(layer));
  }

  void run(std::size_t turn, Stream stream) const {
    const Layer& layer = layers_[turn % layers_.size()];
    layer.plan->run(layer.tensors, {stream, layer.workspace.get(), layer.plan->workspace_bytes()});
  }

  const Platform& device_;
  std::string backend_;
  InputLayout layout_;
  Buffer host_;
  std::vector<Layer> layers_;
};

/// Nothing is assumed of a backend's speed: the part grows for as long as its runs are quick.
Measurement measure_backend(const Workload& workload, const Platform& device,
                            const std::string& backend, double max_seconds) {
  const double all = operations(workload);
  double budget = kFirstOperations;
  while (true) {
    const Workload part = leading_part(workload, budget);
    const double done = operations(part);
    Rig rig(part, device, backend);
    double seconds = rig.seconds();
    // A short run may be mostly start-up: loading a kernel, waking threads, touching pages.
    if (budget == kFirstOperations || seconds < kTimingSeconds) seconds = rig.seconds();
    const double growth = std::min(max_seconds / seconds, kMostGrowth);
    if (done < all && (growth >= 2 || done * growth >= all)) {
      budget = done * growth;
      continue;
    }
    seconds = rig.median_seconds(seconds);
    const auto [error, rows] = rig.accuracy();
    return {.backend = backend,
            .description = rig.description(),
            .seconds = seconds,
            .operations = done,
            .error = error,
            .checked_rows = rows,
            .passed = error < tolerance(workload.dtype)};
  }
}

}  // namespace
}  // namespace measuring

void check_workload(const Workload& workload) {
  measuring::check(workload);
  measuring::config_of(workload);
}

Comparison measure(const Workload& workload, const Platform& platform,
                   const MeasureOptions& options) {
  measuring::check(workload);
  measuring::check(platform, options);
  Comparison comparison{
      .selection = *select(measuring::config_of(workload), platform, options.select),
      .operations = measuring::operations(workload),
      .tolerance = measuring::tolerance(workload.dtype)};
  Selection& selection = comparison.selection;
  std::vector<std::string> fitting = std::exchange(selection.alternatives, {});
  fitting.insert(fitting.begin(), std::exchange(selection.backend, {}));
  for (const std::string& backend : fitting) {
    if (options.on_backend) options.on_backend(backend);
    try {
      comparison.measurements.push_back(
          measuring::measure_backend(workload, platform, backend, options.max_seconds));
    } catch (const Unsupported& declined) {  // Its plan could not be built.
      selection.rejected.push_back(declined.selection().rejected.front());
      continue;
    }
    if (selection.backend.empty()) {
      selection.backend = backend;
    } else {
      selection.alternatives.push_back(backend);
    }
  }
  if (selection.backend.empty()) throw Unsupported(selection);
  return comparison;
}

}  // namespace regard
