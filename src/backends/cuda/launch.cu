#include "backends/cuda/launch.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/cuda/params.cuh"
#include "backends/cuda/passes.cuh"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "device/runtime.hpp"
#include "device/scale.hpp"

namespace regard::cuda {
namespace {

constexpr std::size_t kAlignment = 256;

constexpr std::size_t aligned(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

int at_most_int(std::int64_t count) {
  return static_cast<int>(std::min<std::int64_t>(count, kMaxTokens));
}

ScoreOptions score_options(const Request& request) {
  const Batch& batch = request.batch;
  return {
      .any = changes_scores(request),
      .scale = static_cast<float>(batch.scale),
      .softcap = static_cast<float>(batch.softcap),
      .k_scale = device::Scale::of(batch.k_scale),
      .alibi_slopes = Array::of(batch.alibi_slopes),
      .mask = Array::of(batch.mask),
      .mask_queries = at_most_int(batch.mask.shape[2]),
      .mask_keys = at_most_int(batch.mask.shape[3]),
      .prefix_ranges = Array::of(batch.prefix_ranges),
      .prefix_count = at_most_int(batch.prefix_ranges.shape[1]),
  };
}

/// All but what the kernel, and a run's own arrays and stream, decide.
Params plan_params(const Request& request) {
  const auto& [config, batch, tensors, validate] = request;
  Params params{};
  params.batch = device::BatchSpans::of(batch);
  const std::int64_t blocks = batch.block_table ? tensors.k.shape[0] : 1;
  params.pages = {Array::of(batch.block_table), device::Divisor::of(config.block_size.value_or(1)),
                  static_cast<std::uint32_t>(blocks)};
  params.band = device::BandMask::of(batch.window, config.causal);
  params.options = score_options(request);
  params.sinks = Array::of(batch.sinks);
  params.v_scale = device::Scale::of(batch.v_scale);
  params.list_length = at_most_int(batch.indices.shape[2]);
  params.heads = config.num_heads;
  params.kv_heads = config.num_kv_heads;
  params.group = config.num_heads / config.num_kv_heads;
  params.head_size = config.head_size;
  params.value_size = config.value_size;
  params.dense_queries = batch.queries.layout == Layout::dense;
  params.scale_log2 = params.options.any ? 1 : device::scale_log2(batch.scale);
  return params;
}

/// A loaded kernel and its grid.
struct Grid {
  Kernel kernel;
  Splitting splitting;
  int blocks;
};

Grid make_grid(const Request& request, const DeviceInfo& device, const Kernel& kernel,
               bool may_split) {
  device::load_kernel(kernel.function, kernel.shared_bytes);
  int per_sm = 0;
  device::check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                         &per_sm, kernel.function, kernel.shape.threads(), kernel.shared_bytes),
                     "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  const int resident = std::max(per_sm, 1) * device.cores;
  const Splitting splitting =
      may_split ? choose_splitting(request, kernel.shape, resident) : Splitting{};
  const std::int64_t items = most_items(request, kernel.shape) * splitting.most;
  device::require_countable(
      std::max(items, request.batch.queries.tokens * rows_per_token(request.config, kernel.shape)));
  return {kernel, splitting, static_cast<int>(std::clamp<std::int64_t>(items, 1, resident))};
}

class CudaPlan final : public Plan {
 public:
  CudaPlan(const Request& request, const DeviceInfo& device, const Kernel& kernel)
      : Plan(request),
        params_(plan_params(request)),
        device_(device.device.index),
        planned_(make_grid(request, device, kernel, true)),
        unaligned_(is_plain() ? planned_ : make_grid(request, device, plain_kernel(), false)) {
    const std::size_t tokens = request.tensors.q.shape[0] * request.tensors.q.shape[1];
    if (planned_.splitting.most > 1) {
      const std::size_t partials = tokens * params_.heads * planned_.splitting.most;
      lse_bytes_ = aligned(partials * sizeof(float));
      out_bytes_ = aligned(partials * partial_pitch(params_.value_size) * sizeof(float));
    }
    if (request.batch.indices)
      list_bytes_ = aligned(tokens * params_.list_length * sizeof(int) + 1);
  }

  std::size_t workspace_bytes() const override {
    const std::size_t bytes = lse_bytes_ + out_bytes_ + list_bytes_;
    return bytes == 0 ? 0 : bytes + kAlignment;
  }

  std::string describe() const override {
    const TileShape shape = planned_.kernel.shape;
    const int splits = planned_.splitting.most;
    return concat(is_plain() ? "float32" : "tensor-core", " tiles of ", shape.rows(), " rows by ",
                  shape.keys, " keys, on ", planned_.blocks, " blocks",
                  splits > 1 ? concat(", keys split up to ", splits, " ways") : "");
  }

 private:
  bool is_plain() const { return planned_.kernel.function == plain_kernel().function; }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    const device::CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    const auto& [kernel, splitting, blocks] = first_unaligned(tensors) ? unaligned_ : planned_;
    auto* workspace = reinterpret_cast<std::byte*>(
        aligned(reinterpret_cast<std::uintptr_t>(execution.workspace)));

    Params params = params_;
    params.q = Array::of(tensors.q);
    params.k = Array::of(tensors.k);
    params.v = Array::of(tensors.v);
    params.out = Array::of(tensors.out);
    params.lse = Array::of(tensors.lse);
    params.partials = {reinterpret_cast<float*>(workspace + lse_bytes_),
                       reinterpret_cast<float*>(workspace)};
    params.splitting = splitting;
    params.counter = device::ticket_counter(device_, stream);
    params.rows_per_token = device::Divisor::of(rows_per_token(request().config, kernel.shape));
    params.value_slices = ceil_div(params.value_size, kernel.shape.value_size);

    if (list_bytes_ != 0 && params.batch.size != 0) {
      auto* lists = reinterpret_cast<int*>(workspace + lse_bytes_ + out_bytes_);
      params.key_lists = lists;
      launch_key_lists(params, request().batch.indices, lists, stream);
    }
    std::array<void*, 1> arguments{&params};
    device::check_cuda(cudaLaunchKernel(kernel.function, dim3(blocks), dim3(kernel.shape.threads()),
                                        arguments.data(), kernel.shared_bytes, stream),
                       "launching the cuda kernel");
    if (splitting.most > 1 && params.batch.size != 0) launch_combine(params, stream);
  }

  Params params_;
  int device_;
  Grid planned_;
  Grid unaligned_;
  std::size_t lse_bytes_ = 0;  // The workspace's three parts, in order.
  std::size_t out_bytes_ = 0;
  std::size_t list_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel) {
  const device::CurrentDevice current(device.device.index);
  return std::make_unique<CudaPlan>(request, device, kernel);
}

}  // namespace regard::cuda
