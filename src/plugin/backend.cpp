#include <algorithm>
#include <cstdint>

#include "core/devices.hpp"
#include "plugin/abi.hpp"
#include "plugin/adapters.hpp"
#include "plugin/request.hpp"

namespace regard::plugins {
namespace {

/// The members that both sides know. So a plugin that declares "all" gains none in a later host.
template <class Enum>
EnumSet<Enum> to_set(std::uint64_t bits, std::uint32_t plugin_count, std::uint32_t host_count,
                     EnumSet<Enum> otherwise) {
  if (bits == 0) return otherwise;
  return EnumSet<Enum>::from_bits(bits & (REGARD_BIT(std::min(plugin_count, host_count)) - 1));
}

Sizes to_sizes(const RegardSizes* given, Sizes otherwise) {
  if (given == nullptr) return otherwise;
  const RegardSizes sizes = read(*given, "RegardSizes");
  const int step = sizes.step == 0 ? 1 : sizes.step;
  return {step, sizes.least == 0 ? step : sizes.least,
          sizes.most == 0 ? Sizes::kUnbounded : sizes.most, sizes.only_powers_of_two != 0};
}

Capabilities to_capabilities(const RegardBackend& table, const RegardPlugin& plugin) {
  const Capabilities plain;
  const Capabilities declared{
      .device = device_type_named(text_or(table.device, "cpu")),
      .compute_capabilities = to_sizes(table.compute_capabilities, plain.compute_capabilities),
      .attn_types = to_set(table.attn_types, plugin.attn_type_count, REGARD_ATTN_TYPE_COUNT,
                           plain.attn_types),
      .dtypes = to_set(table.dtypes, plugin.dtype_count, REGARD_DTYPE_COUNT, plain.dtypes),
      .kv_cache_dtypes = to_set(table.kv_cache_dtypes, plugin.dtype_count, REGARD_DTYPE_COUNT,
                                plain.kv_cache_dtypes),
      .head_sizes = offered_head_sizes(to_sizes(table.head_sizes, plain.head_sizes)),
      .block_sizes = to_sizes(table.block_sizes, plain.block_sizes),
      .features =
          to_set(table.features, plugin.feature_count, REGARD_FEATURE_COUNT, plain.features),
      .latent_head_sizes = offered_head_sizes(to_sizes(table.latent_head_sizes, Sizes::none())),
      .latent_value_sizes = offered_head_sizes(to_sizes(table.latent_value_sizes, Sizes::none())),
  };
  validate(declared);
  return declared;
}

class PluginPlan final : public Plan {
 public:
  PluginPlan(const RegardBackend& table, const Request& request, const DeviceInfo& device)
      : Plan(request), table_(table), request_(request, device) {
    if (const auto failure = attempt(table.plan, table.context, request_.get(), &plan_)) {
      throw Declined(failure->why);
    }
    description_ = text_or(plan_.description);
  }

  ~PluginPlan() override {
    if (table_.destroy != nullptr) table_.destroy(table_.context, plan_.state);
  }

  std::size_t workspace_bytes() const override { return plan_.workspace_bytes; }
  std::size_t schedule_bytes() const override { return plan_.schedule_bytes; }
  std::string describe() const override { return description_; }
  bool capturable() const override { return false; }  // The ABI does not ask that of it.

 private:
  void launch(const Tensors& tensors, const Execution& execution) const override {
    const CTensors arrays(tensors);
    const RegardRun run{sizeof(run),      request_.get(),      plan_.state, arrays.get(),
                        execution.stream, execution.workspace, schedule()};
    throw_if(attempt(table_.run, table_.context, &run), "backend", table_.name);
  }

  void make_schedule(void* memory, Stream stream) const override {
    const RegardPreparation preparation{sizeof(preparation), request_.get(), plan_.state, stream,
                                        memory};
    throw_if(attempt(table_.prepare, table_.context, &preparation), "backend", table_.name);
  }

  const RegardBackend& table_;
  CRequest request_;
  RegardPlan plan_{sizeof(plan_), nullptr, 0, nullptr, 0};
  std::string description_;
};

class PluginBackend final : public Backend {
 public:
  PluginBackend(const RegardBackend& table, const RegardPlugin& plugin)
      : table_(table),
        capabilities_(to_capabilities(table, plugin)),
        version_(text_or(plugin.version)) {}

  std::string_view name() const override { return table_.name; }
  Capabilities capabilities() const override { return capabilities_; }
  std::string version() const override { return version_; }

  std::optional<std::string> unavailable(const DeviceInfo& device) const override {
    const RegardDevice described = to_c(device);
    const auto failure = attempt(table_.probe, table_.context, &described);
    return failure ? std::optional(failure->why) : std::nullopt;
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& device) const override {
    return std::make_unique<PluginPlan>(table_, request, device);
  }

 private:
  RegardBackend table_;
  Capabilities capabilities_;
  std::string version_;
};

}  // namespace

std::shared_ptr<const Backend> adapt(const RegardBackend& backend, const RegardPlugin& plugin) {
  const RegardBackend table = read(backend, "RegardBackend");
  require_identifier("a backend", text_or(table.name));
  if (table.run == nullptr) fail("backend '", table.name, "' has no run function");
  return std::make_shared<PluginBackend>(table, plugin);
}

}  // namespace regard::plugins
