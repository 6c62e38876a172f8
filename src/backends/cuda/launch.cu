#include "backends/cuda/launch.hpp"

#include <algorithm>
#include <cstdint>

#include "backends/cuda/params.cuh"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "device/runtime.hpp"
#include "device/scale.hpp"

namespace regard::cuda {
namespace {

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
  };
}

/// All but what the kernel, and a run's own arrays and stream, decide.
Params plan_params(const Request& request) {
  const auto& [config, batch, tensors, validate] = request;
  Params params{};
  params.batch = device::BatchSpans::of(batch);
  params.pages = device::Pages::of(request);
  params.visibility = device::Visibility::of(request);
  params.options = score_options(request);
  params.sinks = Array::of(batch.sinks);
  params.v_scale = device::Scale::of(batch.v_scale);
  params.heads = config.num_heads;
  params.kv_heads = config.num_kv_heads;
  params.group = config.num_heads / config.num_kv_heads;
  params.head_size = config.head_size;
  params.value_size = config.value_size;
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
    if (planned_.splitting.most > 1) {
      const std::int64_t tokens = request.tensors.q.shape[0] * request.tensors.q.shape[1];
      partial_rows_ = static_cast<int>(tokens * params_.heads * planned_.splitting.most);
      device::load_combine();
    }
    if (request.batch.indices) device::load_key_lists();
    Params measured = params_;
    workspace_bytes_ = place_arrays(measured, nullptr);
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  std::string describe() const override {
    const TileShape shape = planned_.kernel.shape;
    const int splits = planned_.splitting.most;
    return concat(is_plain() ? "float32" : "tensor-core", " tiles of ", shape.rows(), " rows by ",
                  shape.keys, " keys, on ", planned_.blocks, " blocks",
                  splits > 1 ? concat(", keys split up to ", splits, " ways") : "");
  }

 private:
  bool is_plain() const { return planned_.kernel.function == plain_kernel().function; }

  /// Returns the bytes that they take.
  std::size_t place_arrays(Params& params, void* memory) const {
    device::Workspace workspace(memory);
    params.partials =
        device::Partials::in(workspace, params.batch.size, partial_rows_, params.value_size);
    params.lists = device::KeyLists::in(workspace, request());
    return workspace.bytes();
  }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    const device::CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    const auto& [kernel, splitting, blocks] = first_unaligned(tensors) ? unaligned_ : planned_;
    Params params = params_;
    params.q = Array::of(tensors.q);
    params.k = Array::of(tensors.k);
    params.v = Array::of(tensors.v);
    params.out = Array::of(tensors.out);
    params.lse = Array::of(tensors.lse);
    place_arrays(params, execution.workspace);
    params.splitting = splitting;
    params.counter = device::ticket_counter(device_, stream);
    params.rows_per_token = device::Divisor::of(rows_per_token(request().config, kernel.shape));
    params.value_slices = ceil_div(params.value_size, kernel.shape.value_size);

    if (request().batch.indices && params.batch.size != 0) {
      device::launch_key_lists(params.lists, params.batch, params.visibility,
                               request().batch.indices, stream);
    }
    device::launch_kernel(kernel.function, params,
                          {dim3(blocks), kernel.shape.threads(), kernel.shared_bytes, stream},
                          "launching the cuda kernel");
    if (splitting.most > 1 && params.batch.size != 0) {
      device::launch_combine(
          {params.partials, params.batch, params.out, params.lse, params.sinks, params.v_scale,
           params.heads, params.group, params.value_size, !is_plain()},
          stream, false);
    }
  }

  Params params_;
  int device_;
  Grid planned_;
  Grid unaligned_;
  int partial_rows_ = 0;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel) {
  const device::CurrentDevice current(device.device.index);
  return std::make_unique<CudaPlan>(request, device, kernel);
}

}  // namespace regard::cuda
