#include "regard/measure.hpp"

#include <algorithm>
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
constexpr double kSampleSeconds = 5e-3;   // A timed sample holds this much work, to hide its start.
constexpr double kMostRunsInSample = 500;
constexpr double kTimingSeconds = 0.5;
constexpr std::size_t kMostSamples = 15;

/// A workload on a device, planned for one backend.
class Rig {
 public:
  Rig(const Workload& workload, const Platform& device, const std::string& backend)
      : device_(device), layout_(workload), host_(platform(Device{}).allocate(layout_.bytes())) {
    layout_.fill(host_.get());
    if (device.info().device.type != DeviceType::cpu) {
      copy_ = device.allocate(layout_.bytes());
      device.copy(Direction::to_device, copy_.get(), host_.get(), layout_.bytes(), nullptr);
    }
    arguments_ = layout_.at(copy_ ? copy_.get() : host_.get(), device.info().device);
    arguments_.options.backend = backend;
    arguments_.options.vision = false;  // It only steers selection, and gives names other meanings.
    plan_ = plan(arguments_.tensors, arguments_.options);
    if (plan_->workspace_bytes() != 0) workspace_ = device.allocate(plan_->workspace_bytes());
  }

  std::string description() const { return plan_->describe(); }

  /// The mean of `runs` runs, queued one after another.
  double seconds(int runs = 1) const {
    const double total = device_.time([&](Stream stream) {
      for (int run = 0; run < runs; ++run) {
        plan_->run(arguments_.tensors, {stream, workspace_.get(), plan_->workspace_bytes()});
      }
    });
    return total / runs;
  }

  Accuracy accuracy() const {
    const Arguments host = layout_.at(host_.get(), {});
    const TensorView& out = arguments_.tensors.out;
    if (copy_) {
      device_.copy(Direction::to_host, host.tensors.out.data, out.data,
                   out.elements() * size_of(out.dtype), nullptr);
    }
    return sample_accuracy(layout_, host);
  }

 private:
  const Platform& device_;
  InputLayout layout_;
  Buffer host_;
  Buffer copy_;
  Buffer workspace_;
  Arguments arguments_;
  std::unique_ptr<Plan> plan_;
};

/// `first` is the time of a run already made. If that was long, warming up was little of it.
double median_seconds(const Rig& rig, double first) {
  if (first >= kTimingSeconds) return first;
  const int runs = static_cast<int>(std::clamp(kSampleSeconds / first, 1.0, kMostRunsInSample));
  std::vector<double> samples;
  for (double spent = 0; spent < kTimingSeconds && samples.size() < kMostSamples;) {
    samples.push_back(rig.seconds(runs));
    spent += samples.back() * runs;
  }
  std::ranges::sort(samples);
  return samples[(samples.size() - 1) / 2];
}

/// Nothing is assumed of a backend's speed: the part grows for as long as its runs are quick.
Measurement measure_backend(const Workload& workload, const Platform& device,
                            const std::string& backend, double max_seconds) {
  const double all = operations(workload);
  double budget = kFirstOperations;
  while (true) {
    const Workload part = leading_part(workload, budget);
    const double done = operations(part);
    const Rig rig(part, device, backend);
    double seconds = rig.seconds();
    // A short run may be mostly start-up: loading a kernel, waking threads, touching pages.
    if (budget == kFirstOperations || seconds < kTimingSeconds) seconds = rig.seconds();
    const double growth = std::min(max_seconds / seconds, kMostGrowth);
    if (done < all && (growth >= 2 || done * growth >= all)) {
      budget = done * growth;
      continue;
    }
    seconds = median_seconds(rig, seconds);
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
