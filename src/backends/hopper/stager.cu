#include "backends/hopper/stager.cuh"

#include <algorithm>
#include <cstdint>

#include "backends/hopper/staging.cuh"
#include "gpu/host/bounds.hpp"
#include "gpu/host/workspace.hpp"

namespace regard::hopper {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocks = 1024;
constexpr int kChunkBytes = sizeof(uint4);

/// A sequence that finds no room is loaded the slow way.
constexpr std::int64_t kMostBytes = 256 << 20;

}  // namespace

Stager::Stager(const Request& request, const Candidate& candidate, TileShape shape)
    : shape_(shape), sequences_(request.batch.size) {
  const auto& [config, batch, tensors, validate] = request;
  const std::int64_t group = config.num_heads / config.num_kv_heads;
  if (!candidate.slow_loads || !can_stage(config, candidate.variant->tile) ||
      batch.queries.max_length * group < kFewestStagedRows) {
    return;
  }
  const int row_bytes = (shape.wide_panels() + shape.value_panels()) * kWideBytes;
  const std::int64_t token_bytes = std::int64_t{row_bytes} * config.num_kv_heads;
  std::int64_t keys = batch.keys.max_length;
  if (batch.window.left != Window::kUnbounded)
    keys = std::min(keys, batch.window.left + batch.queries.max_length + kStagedAlignment);
  const std::int64_t wide = std::min(batch.size, query_tokens(request) * group / kFewestStagedRows);
  const std::int64_t tokens = std::min(wide * keys, kMostBytes / token_bytes);
  if (tokens == 0) return;
  staging_ = {nullptr, nullptr, static_cast<int>(tokens), row_bytes, static_cast<int>(token_bytes)};
  kernel_ = {config.dtype == DType::float16
                 ? reinterpret_cast<const void*>(staging_kernel<__half>)
                 : reinterpret_cast<const void*>(staging_kernel<__nv_bfloat16>),
             kThreads};
  load_kernel(kernel_);
  blocks_ = std::min(ceil_div(staging_.tokens * (row_bytes / kChunkBytes), kThreads), kMostBlocks);
}

std::size_t Stager::bytes() const {
  Staging measured = staging_;
  return staging_.tokens == 0 ? 0 : place(nullptr, measured);
}

CUtensorMap Stager::make_map(void* anchor) const {
  if (staging_.tokens == 0) return {};
  return make_tensor_map(anchor, staging_.row_bytes / kElementBytes, staging_.token_bytes,
                         {.channels = kWideChannels, .rows = shape_.keys, .long_reads = true});
}

void Stager::stage(void* memory, Params& params, cudaStream_t stream) const {
  if (staging_.tokens == 0) return;
  params.staging = staging_;
  place(memory, params.staging);
  const StagingJob job{params, params.staging, Divisor::of(staging_.row_bytes / kChunkBytes),
                       shape_.wide_panels() * kWideBytes / kChunkBytes};
  launch_kernel(kernel_, job, {dim3(blocks_), stream, true},
                "launching the kernel that stages keys");
}

std::size_t Stager::place(void* memory, Staging& staging) const {
  Workspace workspace(memory);
  staging.origins = workspace.take<int>(sequences_);
  staging.rows = workspace.take<std::byte>(std::int64_t{staging.tokens} * staging.token_bytes);
  return workspace.bytes();
}

}  // namespace regard::hopper
