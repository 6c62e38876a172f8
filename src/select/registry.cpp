#include <algorithm>
#include <array>
#include <cstdlib>
#include <iterator>
#include <mutex>
#include <utility>

#include "core/text.hpp"
#include "regard/backend.hpp"
#include "regard/selection.hpp"

namespace regard {
namespace {

/// Names that `without` takes even when no backend of that name is registered.
constexpr std::array<std::string_view, 5> kOptionalLibraries{"cudnn", "flash_attn", "flashinfer",
                                                             "flex_attention", "torch_sdpa"};

template <class Names>
bool lists(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

struct Override {
  std::string backend;
  std::string source;
};

Override override_for(const Config& config, const SelectOptions& options) {
  if (!options.backend.empty()) return {options.backend, "backend"};
  const char* variable = config.vision ? "REGARD_VISION_BACKEND" : "REGARD_BACKEND";
  const char* value = std::getenv(variable);
  return value == nullptr || *value == '\0' ? Override{} : Override{value, variable};
}

std::vector<Reason> reasons_against(const Backend& backend, const Config& config,
                                    const DeviceInfo& device, const SelectOptions& options) {
  const Capabilities capabilities = backend.capabilities();
  std::vector<Reason> reasons = check(capabilities, config, device);
  if (lists(options.without, backend.name())) {
    reasons.push_back({"unavailable", concat(backend.name(), " is named in `without`")});
  } else if (!device.described && capabilities.device == device.device.type) {
    if (auto why = backend.unavailable(device)) reasons.push_back({"unavailable", std::move(*why)});
  }
  return reasons;
}

}  // namespace

void Registry::add(std::shared_ptr<const Backend> backend) {
  if (backend == nullptr || backend->name().empty()) fail("backend is null or has no name");
  const std::unique_lock lock(mutex_);
  for (const auto& known : backends_) {
    if (known->name() == backend->name())
      fail("backend '", known->name(), "' is already registered");
  }
  backends_.push_back(std::move(backend));
}

std::vector<const Backend*> Registry::backends() const {
  const std::shared_lock lock(mutex_);
  std::vector<const Backend*> all;
  all.reserve(backends_.size());
  for (const auto& backend : backends_) all.push_back(backend.get());
  return all;
}

const Backend& Registry::find(std::string_view name, std::string_view argument) const {
  const std::vector<const Backend*> known = backends();
  for (const Backend* backend : known) {
    if (backend->name() == name) return *backend;
  }
  fail(argument, " is '", name,
       "'; known backends: ", join(known, [](const Backend* backend) { return backend->name(); }));
}

std::vector<const Backend*> Registry::order(const Config& config, const Platform& platform) const {
  const std::vector<std::string> names = platform.candidates(config);
  const auto rank = [&](const Backend* backend) {
    const auto place = std::find(names.begin(), names.end(), backend->name());
    return place == names.end() ? -1 : std::distance(names.begin(), place);
  };
  std::vector<const Backend*> ordered = backends();
  std::erase_if(ordered, [&](const Backend* backend) {
    return backend->capabilities().device != platform.info().device.type;
  });
  std::stable_sort(ordered.begin(), ordered.end(),
                   [&](const Backend* a, const Backend* b) { return rank(a) < rank(b); });
  return ordered;
}

Selection Registry::walk(const Config& config, const Platform& platform,
                         const SelectOptions& options,
                         const std::function<void(const Backend&)>& adopt) const {
  validate(config);
  for (const std::string& name : options.without) {
    if (!lists(kOptionalLibraries, name)) find(name, "an entry of without");
  }
  const Override forced = override_for(config, options);
  Selection selection{.config = config, .platform = platform.name(), .forced_by = forced.source};
  const std::vector<const Backend*> candidates =
      forced.backend.empty() ? order(config, platform)
                             : std::vector{&find(forced.backend, forced.source)};

  for (const Backend* backend : candidates) {
    std::string name(backend->name());
    std::vector<Reason> reasons = reasons_against(*backend, config, platform.info(), options);
    if (reasons.empty() && selection.backend.empty()) {
      try {
        adopt(*backend);
        selection.backend = name;
        continue;
      } catch (const Declined& refusal) {
        reasons.push_back({"plan_failed", refusal.what()});
      }
    }
    if (reasons.empty()) {
      selection.alternatives.push_back(std::move(name));
    } else {
      selection.rejected.push_back({std::move(name), std::move(reasons)});
    }
  }
  if (selection.backend.empty()) throw Unsupported(selection);
  return selection;
}

Selection Registry::select(const Config& config, const Platform& platform,
                           const SelectOptions& options) const {
  return walk(config, platform, options, [](const Backend& /*backend*/) {});
}

std::unique_ptr<Plan> Registry::plan(const Request& request, const Platform& platform,
                                     const SelectOptions& options) const {
  if (platform.info().described || platform.info().device != request.tensors.q.device) {
    fail("platform is ", platform.name(), ", but q is on ", request.tensors.q.device);
  }
  std::unique_ptr<Plan> plan;
  Selection selection = walk(request.config, platform, options, [&](const Backend& backend) {
    plan = backend.plan(request, platform.info());
    if (plan == nullptr) throw Declined("it returned no plan");
    plan->takes_unaligned_ = backend.capabilities().features.contains(Feature::unaligned);
  });
  plan->selection_ = std::move(selection);
  return plan;
}

}  // namespace regard
