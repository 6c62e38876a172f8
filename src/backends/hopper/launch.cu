#include "backends/hopper/launch.hpp"

#include <algorithm>
#include <array>

#include "backends/hopper/params.cuh"
#include "backends/hopper/splitting.hpp"
#include "backends/hopper/tensor_map.hpp"
#include "backends/hopper/tiles.hpp"
#include "core/tensors.hpp"
#include "gpu/attention/scale.hpp"
#include "gpu/host/passes.cuh"
#include "gpu/host/runtime.hpp"
#include "gpu/host/tickets.hpp"

namespace regard::hopper {
namespace {

using RowStrides = std::array<std::int64_t, 4>;  // Of q, k, v and out, in bytes.

/// An axis that is never stepped along may have any stride, even one that the driver would refuse.
gpu::Array array_of(const TensorView& tensor) {
  gpu::Array array = gpu::Array::of(tensor);
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.shape[axis] <= 1 || tensor.elements() == 0) array.strides[axis] = 0;
  }
  return array;
}

/// `out` may be absent when planning; it is then taken to be contiguous.
RowStrides row_strides(const Tensors& tensors) {
  const auto stride = [](const TensorView& tensor) { return array_of(tensor).strides[1]; };
  return {stride(tensors.q), stride(tensors.k), stride(tensors.v),
          stride(tensors.out ? tensors.out : contiguous_output(tensors))};
}

Maps make_maps(void* anchor, const Params& params, const RowStrides& strides, TileShape shape) {
  Maps maps{};
  if (shape.plain()) {
    const auto map = [&](std::int64_t stride, Box box) {
      return make_tensor_map(anchor, params.head_size, stride, box);
    };
    const auto panels = [&](std::int64_t stride, int rows) {
      PanelMaps both{};
      if (shape.wide_panels() != 0) both.wide = map(stride, {kWideChannels, rows});
      if (shape.narrow_panel() != 0) both.narrow = map(stride, {shape.narrow_panel(), rows});
      return both;
    };
    maps = {panels(strides[0], shape.rows()), panels(strides[1], shape.keys),
            map(strides[2], {shape.value_panel, shape.keys}),
            map(strides[3], {shape.staging_pitch(), kRowsPerWarp, false})};
  } else if (params.box_keys != 0) {
    // The copy engine takes two fp8 channels for one element.
    const int per_element = params.fp8 ? 2 : 1;
    const auto map = [&](int size, std::int64_t stride) {
      const int channels = size / per_element;
      const bool whole = channels * shape.kv_heads % (2 * kWideChannels) == 0;
      return make_tensor_map(
          anchor, channels, stride,
          {.channels = kWideChannels, .rows = params.box_keys, .long_reads = whole});
    };
    maps.keys.wide = map(params.head_size, strides[1]);
    maps.values = map(params.value_size, strides[2]);
  }
  return maps;
}

int table_lines(const Batch& batch) {
  constexpr std::int64_t kMostLines = 2048;
  const TensorView& table = batch.block_table;
  if (!table || table.strides[1] != 1) return 0;
  const std::int64_t lines =
      (table.shape[1] * size_of(table.dtype) + kTableLineBytes - 1) / kTableLineBytes;
  return lines * batch.size <= kMostLines ? static_cast<int>(lines) : 0;
}

/// Warps. With fp8 the others widen.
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

/// All but what a run's own arrays and stream decide.
Params plan_params(const Request& request, TileShape shape) {
  const auto& [config, batch, tensors, validate] = request;
  Params params{};
  params.batch = gpu::BatchSpans::of(batch);
  params.visibility = gpu::Visibility::of(request);
  params.heads = config.num_heads;
  params.kv_heads = config.num_kv_heads;
  params.group = config.num_heads / config.num_kv_heads;
  params.head_size = config.head_size;
  params.value_size = config.value_size;
  params.prescaled = !gpu::is_plain_scale(batch.scale);
  params.scale = static_cast<float>(batch.scale);
  params.scale_log2 = params.prescaled ? gpu::kLog2E : gpu::scale_log2(batch.scale);

  params.fp8 = is_fp8(config.kv_cache_dtype);
  params.batch_invariant = config.batch_invariant;
  params.box_keys = box_keys(config, shape);
  params.boxes = params.box_keys == 0 ? 0 : shape.stored_keys() / params.box_keys;
  params.paired = prefers_pairs(request, shape);
  params.loaders = loaders(params, shape);
  params.table_lines = table_lines(batch);
  params.rows_per_token = gpu::Divisor::of(rows_per_token(config, shape));
  params.pages = gpu::Pages::of(request);
  params.softcap = static_cast<float>(batch.softcap);
  params.alibi_slopes = gpu::Array::of(batch.alibi_slopes);
  params.sinks = gpu::Array::of(batch.sinks);
  params.k_scale = gpu::Scale::of(batch.k_scale);
  params.v_scale = gpu::Scale::of(batch.v_scale);
  return params;
}

/// Throws `Declined` for a batch beyond the kernel's 32-bit counts.
int grid_blocks(const Request& request, const DeviceInfo& device, TileShape shape,
                std::int64_t splits, int cluster) {
  const std::int64_t items = most_items(request, shape);
  gpu::require_countable(
      std::max(request.config.batch_invariant ? items * splits : items,
               request.batch.queries.tokens * rows_per_token(request.config, shape)));
  const std::int64_t clusters = device.cores * blocks_per_sm(request, shape) / cluster;
  return cluster * static_cast<int>(std::clamp<std::int64_t>(items * splits, 1, clusters));
}

int checked_partial_rows(const Request& request, TileShape shape, std::int64_t splits, int blocks) {
  constexpr std::int64_t kMost = 1 << 26;  // A warp sums 32 such counts in 32 bits.
  const std::int64_t rows = partial_rows(request, shape, splits, blocks);
  if (rows > kMost)
    fail<Declined>(rows, " partial results are not supported; offered: up to ", kMost);
  return static_cast<int>(rows);
}

class HopperPlan final : public Plan {
 public:
  HopperPlan(const Request& request, const DeviceInfo& device, const Kernel& kernel)
      : Plan(request),
        params_(plan_params(request, kernel.shape)),
        strides_(row_strides(request.tensors)),
        kernel_(kernel),
        device_(device.device.index),
        splits_(most_splits(request, kernel.shape, device.cores)),
        blocks_(grid_blocks(request, device, kernel.shape, splits_, cluster())),
        passes_(request, checked_partial_rows(request, kernel.shape, splits_, blocks_)) {
    params_.fixed_splits = fixed_splits(request, kernel.shape, splits_, blocks_);
    gpu::load_kernel(kernel.function, kernel.shared_bytes);
    anchor_ = find_anchor();
    params_.anchor = static_cast<const std::byte*>(anchor_);
    params_.maps = make_maps(anchor_, params_, strides_, kernel.shape);
  }

  std::size_t workspace_bytes() const override { return passes_.workspace_bytes(); }

  std::string describe() const override {
    const TileShape shape = kernel_.shape;
    return concat("tiles of ", shape.rows(), shape.plain() ? " queries by " : " packed rows by ",
                  shape.keys, " keys by ", shape.head_size, " channels, on ", blocks_, " blocks",
                  params_.paired ? " in pairs" : "",
                  passes_.splits() ? ", keys split as needed" : "");
  }

 private:
  int cluster() const { return params_.paired ? 2 : 1; }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    const gpu::CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    Params params = params_;
    if (const RowStrides strides = row_strides(tensors); strides != strides_) {
      params.maps = make_maps(anchor_, params, strides, kernel_.shape);
    }
    params.q = array_of(tensors.q);
    params.k = array_of(tensors.k);
    params.v = array_of(tensors.v);
    params.out = array_of(tensors.out);
    params.lse = gpu::Array::of(tensors.lse);
    if (params.fixed_splits != 1) params.counter = gpu::ticket_counter(device_, stream);
    params.joins = kernel_.shape.thin() && passes_.splits() && params.counter != nullptr;

    passes_.before(request(), params, execution);
    if (kernel_.shape.thin() || kernel_.shape.latent())
      params.warming = plan_warming(request().batch, params, kernel_.shape,
                                    blocks_ * kernel_.shape.warpgroups * 4);
    // Each kernel sets itself up while the one before it drains.
    gpu::launch_kernel(
        kernel_.function, params,
        {dim3(blocks_), kernel_.threads, kernel_.shared_bytes, stream, true, cluster()},
        "launching the hopper kernel");
    if (!params.joins && params.fixed_splits != 1)
      passes_.after(params, stream, {.vector_rows = true, .overlap = true});
  }

  Params params_;
  RowStrides strides_;
  Kernel kernel_;
  int device_;
  std::int64_t splits_;
  int blocks_;
  gpu::Passes passes_;
  void* anchor_ = nullptr;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel) {
  const gpu::CurrentDevice current(device.device.index);
  return std::make_unique<HopperPlan>(request, device, kernel);
}

}  // namespace regard::hopper
