#include "select/trials.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "core/option_list.hpp"
#include "core/scalar.hpp"
#include "core/text.hpp"
#include "gpu/host/context.hpp"
#include "measure/accuracy.hpp"
#include "regard/notices.hpp"

namespace regard::selecting {
namespace {

/// In tolerances: two results that are each within one, and a margin.
constexpr double kMostApart = 3;

struct Results {
  std::vector<double> out;
  std::vector<double> lse;
};

/// One backend's run, on its own copy of the case.
class Run {
 public:
  Run(const Platform& platform, Stream stream) : platform_(platform), stream_(stream) {}

  Results operator()(const Planner& planner, const Backend& backend, Tensors tensors,
                     Options options) {
    for (TensorView* view : {&tensors.q, &tensors.k, &tensors.v, &tensors.out, &tensors.lse})
      upload(*view);
    for_each_option(options, Overloaded{
                                 [&](const char*, TensorView& view, Elements) { upload(view); },
                                 [](const char*, const auto&) {},
                             });
    const std::unique_ptr<Plan> plan = planner(backend, make_request(tensors, options));
    const std::size_t bytes = plan->workspace_bytes();
    plan->run(tensors, {stream_, allocate(bytes), bytes});
    return {download(tensors.out), download(tensors.lse)};
  }

 private:
  static std::size_t bytes_of(const TensorView& view) {
    return view.elements() * size_of(view.dtype);
  }

  void* allocate(std::size_t bytes) {
    return bytes == 0 ? nullptr : buffers_.emplace_back(platform_.allocate(bytes)).get();
  }

  void upload(TensorView& view) {
    if (!view) return;
    const void* host = std::exchange(view.data, allocate(bytes_of(view)));
    view.device = platform_.info().device;
    platform_.copy(Direction::to_device, view.data, host, bytes_of(view), stream_);
  }

  std::vector<double> download(const TensorView& view) const {
    if (!view) return {};
    std::vector<std::byte> bytes(bytes_of(view));
    platform_.copy(Direction::to_host, bytes.data(), view.data, bytes.size(), stream_);
    std::vector<double> values;
    for (std::size_t at = 0; at < bytes.size(); at += size_of(view.dtype))
      values.push_back(load_real(&bytes[at], view.dtype));
    return values;
  }

  const Platform& platform_;
  Stream stream_;
  std::vector<Buffer> buffers_;
};

/// Relative to `expected`. Equal infinities add nothing.
double distance(const std::vector<double>& found, const std::vector<double>& expected) {
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    if (found[index] != expected[index])
      squared_error += std::pow(found[index] - expected[index], 2);
    if (std::isfinite(expected[index])) squared_norm += std::pow(expected[index], 2);
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

/// Empty if there is none. A backend that declines the case has shown nothing, and that is thrown
/// on.
std::string find_fault(const Backend& backend, const Backend& judge, const Kind& kind,
                       const Platform& platform, const Planner& planner) {
  const SmallCase small(kind);
  std::string fault;
  platform.time([&](Stream stream) {
    const Results expected = Run(platform, stream)(planner, judge, small.tensors, small.options);
    try {
      const Results found = Run(platform, stream)(planner, backend, small.tensors, small.options);
      const double error = distance(found.out, expected.out) + distance(found.lse, expected.lse);
      if (std::isnan(error) || error > kMostApart * measuring::tolerance(kind.config.dtype))
        fault = concat("its result differs from ", judge.name(), "'s by ", error);
    } catch (const DeviceError& failure) {
      fault = failure.what();
    }
  });
  return fault;
}

}  // namespace

void Trials::require_pass(const Backend& backend, const Backend& judge, const Request& request,
                          const Platform& platform, const Planner& planner) {
  const Trial trial{&backend, &platform, Kind::of(request)};
  std::optional<std::string> fault = fault_in(trial);
  if (!fault) {
    const auto run = [&] { fault = find_fault(backend, judge, trial.kind, platform, planner); };
    if (const Device device = platform.info().device; device.type != DeviceType::cuda) {
      run();
    } else if constexpr (REGARD_WITH_CUDA != 0) {
      const gpu::CurrentDevice current(device.index);
      const gpu::OutsideCapture outside;
      run();
    }
    const std::scoped_lock lock(mutex_);
    verdicts_.push_back({trial, fault.value_or("")});
  }
  if (!fault || fault->empty()) return;
  const std::string reason =
      concat("it failed a check on a small call of this kind, on ", platform.name(), ": ", *fault);
  const std::string notice = concat(backend.name(), " is set aside: ", reason);
  notify_once(notice, notice);
  throw Declined(reason);
}

void Trials::forget(const Backend& backend) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(verdicts_, [&](const Verdict& each) { return each.trial.backend == &backend; });
}

std::optional<std::string> Trials::fault_in(const Trial& trial) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(verdicts_, trial, &Verdict::trial);
  return found == verdicts_.end() ? std::nullopt : std::optional(found->fault);
}

}  // namespace regard::selecting
