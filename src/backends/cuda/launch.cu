#include "backends/cuda/launch.hpp"

#include <algorithm>
#include <cstdint>

#include "backends/cuda/params.cuh"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "gpu/attention/scale.hpp"
#include "gpu/host/passes.cuh"
#include "gpu/host/runtime.hpp"
#include "gpu/schedule/rows.hpp"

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
      .k_scale = gpu::Scale::of(batch.k_scale),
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
  params.batch = gpu::BatchSpans::of(batch);
  params.pages = gpu::Pages::of(request);
  params.visibility = gpu::Visibility::of(request);
  params.options = score_options(request);
  params.sinks = Array::of(batch.sinks);
  params.v_scale = gpu::Scale::of(batch.v_scale);
  params.heads = config.num_heads;
  params.kv_heads = config.num_kv_heads;
  params.group = config.num_heads / config.num_kv_heads;
  params.head_size = config.head_size;
  params.value_size = config.value_size;
  params.scale_log2 = params.options.any ? 1 : gpu::scale_log2(batch.scale);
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
  gpu::load_kernel(kernel.function, kernel.shared_bytes);
  int per_sm = 0;
  gpu::check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                      &per_sm, kernel.function, kernel.shape.threads(), kernel.shared_bytes),
                  "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  const int resident = std::max(per_sm, 1) * device.cores;
  const Splitting splitting =
      may_split ? choose_splitting(request, kernel.shape, resident) : Splitting{};
  const std::int64_t items = most_items(request, kernel.shape) * splitting.most;
  gpu::require_countable(std::max(
      items,
      request.batch.queries.tokens * gpu::rows_per_token(request.config, kernel.shape.rows())));
  return {kernel, splitting, static_cast<int>(std::clamp<std::int64_t>(items, 1, resident))};
}

int partial_rows(const Request& request, Splitting splitting) {
  if (splitting.most == 1) return 0;
  return static_cast<int>(gpu::query_tokens(request) * request.config.num_heads * splitting.most);
}

class CudaPlan final : public Plan {
 public:
  CudaPlan(const Request& request, const DeviceInfo& device, const Kernel& kernel)
      : Plan(request),
        params_(plan_params(request)),
        device_(device.device.index),
        planned_(make_grid(request, device, kernel, true)),
        unaligned_(is_plain() ? planned_ : make_grid(request, device, plain_kernel(), false)),
        passes_(request, partial_rows(request, planned_.splitting)) {}

  std::size_t workspace_bytes() const override { return passes_.workspace_bytes(); }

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
    const gpu::CurrentDevice current(device_);
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    const auto& [kernel, splitting, blocks] = first_unaligned(tensors) ? unaligned_ : planned_;
    Params params = params_;
    params.q = Array::of(tensors.q);
    params.k = Array::of(tensors.k);
    params.v = Array::of(tensors.v);
    params.out = Array::of(tensors.out);
    params.lse = Array::of(tensors.lse);
    params.splitting = splitting;
    params.counter = gpu::ticket_counter(device_, stream);
    params.rows_per_token =
        gpu::Divisor::of(gpu::rows_per_token(request().config, kernel.shape.rows()));
    params.value_slices = ceil_div(params.value_size, kernel.shape.value_size);

    passes_.before(request(), params, execution);
    gpu::launch_kernel(kernel.function, params,
                       {dim3(blocks), kernel.shape.threads(), kernel.shared_bytes, stream},
                       "launching the cuda kernel");
    if (splitting.most > 1) {
      passes_.after(params, stream, {.vector_rows = !is_plain(), .overlap = false});
    }
  }

  Params params_;
  int device_;
  Grid planned_;
  Grid unaligned_;
  gpu::Passes passes_;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device,
                                const Kernel& kernel) {
  const gpu::CurrentDevice current(device.device.index);
  return std::make_unique<CudaPlan>(request, device, kernel);
}

}  // namespace regard::cuda
