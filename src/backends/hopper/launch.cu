#include "backends/hopper/launch.hpp"

#include <algorithm>
#include <array>

#include "backends/hopper/params.cuh"
#include "backends/hopper/tensor_map.hpp"
#include "core/tensors.hpp"
#include "device/runtime.hpp"
#include "device/scale.hpp"
#include "device/tickets.hpp"

namespace regard::hopper {
namespace {

using RowStrides = std::array<std::int64_t, 4>;  // Of q, k, v and out, in bytes.

/// An axis that is never stepped along may have any stride, even one that the driver would refuse.
device::Array array_of(const TensorView& tensor) {
  device::Array array = device::Array::of(tensor);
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

Maps make_maps(void* anchor, int head_size, const RowStrides& strides, TileShape shape) {
  const auto map = [&](std::int64_t stride, Box box) {
    return make_tensor_map(anchor, head_size, stride, box);
  };
  const auto panels = [&](std::int64_t stride, int rows) {
    PanelMaps maps{};
    if (shape.wide_panels() != 0) maps.wide = map(stride, {64, rows});
    if (shape.narrow_panel() != 0) maps.narrow = map(stride, {shape.narrow_panel(), rows});
    return maps;
  };
  return {panels(strides[0], shape.queries()), panels(strides[1], shape.keys),
          map(strides[2], {shape.value_panel, shape.keys}),
          map(strides[3], {shape.staging_pitch(), kRowsPerWarp, false})};
}

/// All but what a run's own arrays and stream decide.
Params plan_params(const Request& request) {
  const auto& [config, batch, tensors, validate] = request;
  Params params{};
  params.batch = device::BatchSpans::of(batch);
  params.mask = device::BandMask::of(batch.window, config.causal);
  params.heads = config.num_heads;
  params.heads_per_kv_head = config.num_heads / config.num_kv_heads;
  params.head_size = config.head_size;
  params.prescaled = !device::is_plain_scale(batch.scale);
  params.prescale = static_cast<float>(batch.scale);
  params.scale_log2 = params.prescaled ? device::kLog2E : device::scale_log2(batch.scale);
  return params;
}

/// The most query tiles that valid lengths can make, counting each head.
std::int64_t most_items(const Request& request, TileShape shape) {
  const std::int64_t tokens = request.tensors.q.shape[0] * request.tensors.q.shape[1];
  return (tokens / shape.queries() + request.batch.size) * request.config.num_heads;
}

class HopperPlan final : public Plan {
 public:
  HopperPlan(const Request& request, const DeviceInfo& device, const Kernel& kernel)
      : Plan(request),
        params_(plan_params(request)),
        strides_(row_strides(request.tensors)),
        kernel_(kernel),
        device_(device.device.index),
        blocks_(static_cast<int>(std::clamp<std::int64_t>(
            most_items(request, kernel.shape), 1, device.cores * kernel.shape.blocks_per_sm))) {
    const device::CurrentDevice current(device_);
    device::load_kernel(kernel.function, kernel.shared_bytes);
    anchor_ = find_anchor();
    params_.anchor = static_cast<const std::byte*>(anchor_);
    params_.maps = make_maps(anchor_, params_.head_size, strides_, kernel.shape);
  }

  std::string describe() const override {
    return concat("tiles of ", kernel_.shape.queries(), " queries by ", kernel_.shape.keys,
                  " keys by ", kernel_.shape.head_size, " channels, on ", blocks_, " blocks");
  }

 private:
  void launch(const Tensors& tensors, const Execution& execution) const override {
    const device::CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    Params params = params_;
    if (const RowStrides strides = row_strides(tensors); strides != strides_) {
      params.maps = make_maps(anchor_, params.head_size, strides, kernel_.shape);
    }
    params.q = array_of(tensors.q);
    params.k = array_of(tensors.k);
    params.v = array_of(tensors.v);
    params.out = array_of(tensors.out);
    params.lse = device::Array::of(tensors.lse);
    params.counter = device::ticket_counter(device_, stream);

    // The kernel sets up its barriers while the one before it drains.
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(blocks_);
    config.blockDim = dim3(kernel_.threads);
    config.dynamicSmemBytes = kernel_.shared_bytes;
    config.stream = stream;
    config.attrs = &overlap;
    config.numAttrs = 1;
    std::array<void*, 1> arguments{&params};
    device::check_cuda(cudaLaunchKernelExC(&config, kernel_.function, arguments.data()),
                       "launching the hopper kernel");
  }

  Params params_;
  RowStrides strides_;
  Kernel kernel_;
  int device_;
  int blocks_;
  void* anchor_ = nullptr;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel) {
  device::require_countable(most_items(request, kernel.shape));
  return std::make_unique<HopperPlan>(request, device, kernel);
}

}  // namespace regard::hopper
