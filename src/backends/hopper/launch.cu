// Starting a compiled kernel from the host.
#include <algorithm>
#include <array>
#include <numeric>

#include "backends/hopper/backend.hpp"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/params.cuh"
#include "backends/hopper/stager.cuh"
#include "backends/hopper/tiles.hpp"
#include "core/tensors.hpp"
#include "gpu/host/passes.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::hopper {

namespace {

using RowStrides = std::array<std::int64_t, 4>;  // Of q, k, v and out, in bytes.

/// `out` may be absent when planning; it is then taken to be contiguous.
RowStrides row_strides(const Tensors& tensors) {
  const auto stride = [](const TensorView& tensor) { return rows_of(tensor).strides[1]; };
  return {stride(tensors.q), stride(tensors.k), stride(tensors.v),
          stride(tensors.out ? tensors.out : contiguous_output(tensors))};
}

Maps make_maps(const Params& params, const RowStrides& strides, TileShape shape,
               const Stager& stager) {
  Maps maps{};
  if (shape.plain()) {
    const auto map = [&](std::int64_t stride, Box box) {
      return make_tensor_map(params.anchor, params.head_size, stride, box);
    };
    const auto panels = [&](std::int64_t stride, int rows) {
      PanelMaps both{};
      if (shape.wide_panels() != 0) both.wide = map(stride, {kWideChannels, rows});
      if (shape.narrow_panel() != 0) both.narrow = map(stride, {shape.narrow_panel(), rows});
      return both;
    };
    maps = {panels(strides[0], shape.rows()), panels(strides[1], shape.keys),
            map(strides[2], {shape.value_panel, shape.keys}),
            map(strides[3], {shape.staging_pitch(), kFragmentRows, false})};
  } else if (params.box_keys != 0) {
    // The copy engine takes two fp8 channels for one element.
    const int per_element = params.fp8 ? 2 : 1;
    const auto map = [&](int size, std::int64_t stride) {
      const int channels = size / per_element;
      const bool whole = channels * shape.kv_heads % (2 * kWideChannels) == 0;
      return make_tensor_map(
          params.anchor, channels, stride,
          {.channels = kWideChannels, .rows = params.box_keys, .long_reads = whole});
    };
    maps.keys.wide = map(params.head_size, strides[1]);
    maps.values = map(params.value_size, strides[2]);
  }
  maps.staged = stager.make_map(params.anchor);
  return maps;
}

bool has_whole_lines(const Config& config) {
  const auto common =
      std::gcd(config.head_size, config.value_size) * size_of(config.kv_cache_dtype);
  return config.num_kv_heads == 1 || common % kLineBytes == 0;
}

/// Of the three warps after the scheduler. With an fp8 cache, two of them widen it instead.
int loaders(const Params& params, TileShape shape) {
  if (params.fp8) return 1;
  if (params.box_keys == 0) return 3;
  return shape.latent() ? 1 : 2;
}

/// About as much as the memory delivers while the schedule is made. In a short step more would only
/// queue ahead of the loads that are awaited. With fp8 the memory does not set the pace.
Warming plan_warming(const Batch& batch, const Params& params, TileShape shape, int warps) {
  constexpr double kMostBytes = 12 << 20;
  constexpr double kFewestBytes = 3 << 20;
  constexpr double kShare = 1.0 / 6;
  if (params.fp8 || params.lists.keys != nullptr || batch.size == 0) return {};
  const int key_bytes = params.head_size * kElementBytes;
  const int value_bytes = shape.latent() ? 0 : params.value_size * kElementBytes;
  const double token_bytes = static_cast<double>(key_bytes + value_bytes) * params.kv_heads;
  std::int64_t keys = batch.keys.max_length;
  if (batch.window.left != Window::kUnbounded) keys = std::min(keys, batch.window.left);
  const double bytes =
      std::min(kShare * token_bytes * static_cast<double>(batch.size * keys), kMostBytes);
  if (bytes < kFewestBytes) return {};
  const bool adjacent = params.k.strides[2] == key_bytes && params.v.strides[2] == value_bytes;
  const int heads = adjacent ? params.kv_heads : 1;
  const auto tokens = static_cast<std::int64_t>(bytes / token_bytes);
  const auto slots = static_cast<int>(
      std::min<std::int64_t>(std::max(warps / params.batch.size, 1), tokens / params.batch.size));
  if (slots == 0) return {};
  const auto each = static_cast<int>(tokens / params.batch.size / slots);
  return {slots, each, params.kv_heads / heads, key_bytes * heads, value_bytes * heads};
}

Passes::Grid load(const Request& request, const DeviceInfo& device, const Variant& variant) {
  const Config& config = request.config;
  const TileShape& shape = kShapes.at(variant.kernel);
  const Kernel kernel = shape.direct() ? listed_direct_kernel(config.dtype, variant.kernel)
                        : config.dtype == DType::float16
                            ? listed_kernel<__half>(variant.kernel)
                            : listed_kernel<__nv_bfloat16>(variant.kernel);
  load_kernel(kernel);
  return {.kernel = kernel,
          .resident = device.cores * variant.tile.blocks_per_sm,
          .overlap = true,
          // A box must not straddle blocks.
          .key_alignment = config.block_size ? std::max(box_keys(config, shape), 1) : 1};
}

class HopperPlan final : public Plan {
 public:
  HopperPlan(const Request& request, const DeviceInfo& device, const Candidate& candidate)
      : Plan(request),
        passes_(request, candidate, menu().costs, load(request, device, *candidate.variant)),
        params_{passes_.job()},
        shape_(kShapes.at(candidate.variant->kernel)),
        stager_(request, candidate, shape_),
        strides_(row_strides(request.tensors)) {
    params_.anchor = find_anchor();
    params_.fp8 = is_fp8(request.config.kv_cache_dtype);
    params_.whole_lines = has_whole_lines(request.config);
    params_.box_keys = box_keys(request.config, shape_);
    if (params_.box_keys != 0) params_.boxes = shape_.stored_keys() / params_.box_keys;
    params_.loaders = loaders(params_, shape_);
    params_.maps = make_maps(params_, strides_, shape_, stager_);
  }

  std::size_t schedule_bytes() const override { return passes_.schedule_bytes(); }
  std::size_t workspace_bytes() const override {
    return passes_.workspace_bytes() + stager_.bytes();
  }
  std::size_t least_workspace_bytes() const override {
    return passes_.workspace_bytes(prepared()) + stager_.bytes();
  }
  std::string describe() const override { return passes_.describe(prepared()); }

 private:
  void make_schedule(void* memory, Stream stream) const override {
    passes_.prepare(memory, stream);
  }

  bool reads_schedule_of(const Plan& leader) const override {
    return passes_.runs_as(dynamic_cast<const HopperPlan&>(leader).passes_);
  }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    const CurrentDevice current(passes_.context());
    Params params = params_;
    if (const RowStrides strides = row_strides(tensors); strides != strides_)
      params.maps = make_maps(params, strides, shape_, stager_);
    passes_.begin(request(), tensors, execution, schedule(), params);
    stager_.stage(static_cast<std::byte*>(execution.workspace) +
                      passes_.workspace_bytes(schedule() != nullptr),
                  params, static_cast<cudaStream_t>(execution.stream));
    // A prepared block knows its first keys at once, and an early fetch only competes with them.
    if ((shape_.thin() || shape_.halved()) && !shape_.direct() && schedule() == nullptr) {
      params.warming =
          plan_warming(request().batch, params, shape_, params.blocks * shape_.warpgroups * 4);
    }
    passes_.attend(params, execution);
  }

  Passes passes_;
  Params params_;
  TileShape shape_;
  Stager stager_;
  RowStrides strides_;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Candidate& candidate) {
  const CurrentDevice current(device.device.index);
  return std::make_unique<HopperPlan>(request, device, candidate);
}

}  // namespace regard::hopper
