#include "plugin/staging.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "core/callers_form.hpp"
#include "core/option_list.hpp"
#include "core/strides.hpp"
#include "core/text.hpp"

namespace regard::plugins {
namespace {

/// The device's copy of the memory that some views touch.
class Stage {
 public:
  /// Points the views at the copy, which is not yet filled.
  Stage(const Platform& device, std::vector<TensorView*> views) : device_(device) {
    std::erase_if(views, [](const TensorView* view) { return !*view; });
    std::ranges::sort(views, {}, [](const TensorView* view) { return first_byte(*view); });
    for (const TensorView* view : views) {
      const std::int64_t end = address_of(*view) + footprint(*view).end;
      if (regions_.empty() || first_byte(*view) > regions_.back().end) {
        regions_.push_back({first_byte(*view), end});
      }
      regions_.back().end = std::max(regions_.back().end, end);
    }
    for (Region& region : regions_) {
      region.copy = device.allocate(region.end - region.begin + kAlignment);
    }
    for (TensorView* view : views) {
      const auto region = std::ranges::lower_bound(regions_, first_byte(*view), {}, &Region::end);
      view->data = region->on_device(address_of(*view));
      view->device = device.info().device;
    }
  }

  void upload() const {
    for (const Region& region : regions_) {
      device_.copy(Direction::to_device, region.on_device(region.begin),
                   reinterpret_cast<void*>(region.begin), region.end - region.begin, nullptr);
    }
  }

  /// With what lies between its elements, so that a stray write shows.
  void download(const TensorView& host, const TensorView& copy) const {
    if (host.elements() == 0) return;
    const auto [begin, end] = footprint(host);
    device_.copy(Direction::to_host, host.at(0) + begin, copy.at(0) + begin, end - begin, nullptr);
  }

 private:
  static constexpr std::int64_t kAlignment = 64;

  struct Region {
    std::int64_t begin = 0;
    std::int64_t end = 0;
    Buffer copy{};

    void* on_device(std::int64_t address) const {
      return static_cast<std::byte*>(copy.get()) + begin % kAlignment + (address - begin);
    }
  };

  static std::int64_t first_byte(const TensorView& view) {
    return address_of(view) + footprint(view).begin;
  }

  const Platform& device_;
  std::vector<Region> regions_;
};

std::vector<TensorView*> views_of(Tensors& tensors) {
  return {&tensors.q, &tensors.k, &tensors.v, &tensors.out, &tensors.lse};
}

std::vector<TensorView*> views_of(Options& options) {
  std::vector<TensorView*> views;
  for_each_option(
      options, Overloaded{
                   [&](const char* /*name*/, TensorView& view, Elements /*elements*/) {
                     views.push_back(&view);
                   },
                   [&](const char* /*name*/, KvScale& scale) { views.push_back(&scale.per_head); },
                   [](const char* /*name*/, auto& /*constant*/) {},
               });
  return views;
}

class StagedPlan final : public Plan {
 public:
  StagedPlan(const Backend& backend, const Platform& device, const Request& request)
      : Plan(request),
        device_(device),
        options_(callers_options(request)),
        option_arrays_(device, views_of(options_)) {
    Tensors tensors = callers_tensors(request.tensors, request.batch);
    const Stage arrays(device, views_of(tensors));
    option_arrays_.upload();
    try {
      inner_ = Registry::global().plan(make_request(tensors, options_), device,
                                       {.backend = std::string(backend.name())});
    } catch (const Unsupported& refusal) {
      throw Declined(refusal.selection().rejected.front().reasons.front().message);
    }
  }

  std::string describe() const override { return inner_->describe(); }
  bool capturable() const override { return false; }

 private:
  void launch(const Tensors& tensors, const Execution& /*execution*/) const override {
    const Tensors host = callers_tensors(tensors, request().batch);
    Tensors copies = host;
    const Stage arrays(device_, views_of(copies));
    const std::size_t bytes = inner_->workspace_bytes();
    const Buffer workspace = device_.allocate(bytes);
    arrays.upload();
    const std::scoped_lock lock(mutex_);  // Runs share the options' copies.
    option_arrays_.upload();
    inner_->run(copies, {nullptr, workspace.get(), bytes});
    arrays.download(host.out, copies.out);
    arrays.download(host.lse, copies.lse);
  }

  void make_schedule(void* /*memory*/, Stream /*stream*/) const override {
    const std::scoped_lock lock(mutex_);
    option_arrays_.upload();
    inner_->prepare();
  }

  const Platform& device_;
  Options options_;
  Stage option_arrays_;
  std::unique_ptr<Plan> inner_;
  mutable std::mutex mutex_;
};

class StagedBackend final : public Backend {
 public:
  StagedBackend(const Backend& backend, const Platform& device)
      : backend_(backend), device_(device), name_(concat(backend.name(), "_staged")) {}

  std::string_view name() const override { return name_; }

  Capabilities capabilities() const override {
    Capabilities declared = backend_.capabilities_on(device_.info().device.type);
    declared.device = DeviceType::cpu;
    return declared;
  }

  std::optional<std::string> unavailable(const DeviceInfo& /*host*/) const override {
    return backend_.unavailable(device_.info());
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& /*host*/) const override {
    return std::make_unique<StagedPlan>(backend_, device_, request);
  }

 private:
  const Backend& backend_;
  const Platform& device_;
  std::string name_;
};

}  // namespace

std::shared_ptr<const Backend> staged(const Backend& backend, const Platform& device) {
  return std::make_shared<StagedBackend>(backend, device);
}

}  // namespace regard::plugins
