// A run: describe the batch on the device, then hand it to a cached graph.
#include <algorithm>
#include <cstdint>

#include "backends/cudnn/library.hpp"
#include "backends/cudnn/plan.hpp"
#include "backends/cudnn/slots.cuh"
#include "gpu/host/runtime.hpp"
#include "gpu/host/workspace.hpp"

namespace regard::cudnn {
namespace {

/// A mask that needs a larger copy is better left to a backend that reads it in place.
constexpr double kMostBiasBytes = 1U << 31U;

/// All in the workspace.
struct Scratch {
  SlotArrays slots{};
  Masking masking{};
  TensorView queries{};  // Absent unless they are copied.
  void* for_graph = nullptr;
};

Slots slots_of(const Request& request, const GraphKey& key) {
  const Batch& batch = request.batch;
  const auto room = [&](std::int64_t declared, int mask_axis) {
    const std::int64_t covered = batch.mask ? batch.mask.shape[mask_axis] : kMaxTokens;
    return static_cast<int>(std::min(declared, covered));
  };
  return {
      .queries = gpu::Sequences::of(batch.queries),
      .keys = gpu::Sequences::of(batch.keys),
      .band = gpu::BandMask::of(batch.window, request.config.causal),
      .sequences = static_cast<int>(batch.size),
      .max_queries = room(key.max_queries, 2),
      .max_keys = room(key.max_keys, 3),
      .may_overflow = !batch.mask &&
                      (key.max_queries < batch.queries.tokens || key.max_keys < batch.keys.tokens),
  };
}

/// Empty slots are never read, so the bias has room only for real sequences.
Masking masking_of(const Request& request, const GraphKey& key, const Bias& bias,
                   gpu::Workspace& workspace) {
  Masking masking{
      .mask = gpu::Array::of(request.batch.mask),
      .sequences = bias.per_sequence ? static_cast<int>(request.batch.size) : 1,
      .heads = bias.per_head ? key.heads : 1,
      .queries = bias.per_query ? static_cast<int>(key.max_queries) : 1,
      .keys = static_cast<int>(key.max_keys),
  };
  const std::int64_t row_bytes = key.max_keys * size_of(bias.dtype);
  const double bytes = static_cast<double>(masking.rows()) * static_cast<double>(row_bytes);
  if (bytes > kMostBiasBytes) {
    fail<Declined>("the mask would need a copy of ", bytes / 1e9, " GB; offered: up to ",
                   kMostBiasBytes / 1e9);
  }
  masking.bias = gpu::Array::of(
      TensorView::contiguous(workspace.take<std::byte>(masking.rows() * row_bytes), bias.dtype,
                             {masking.sequences, masking.heads, masking.queries, masking.keys}));
  masking.shifts = workspace.take<float>(masking.rows());
  return masking;
}

TensorView room_for_queries(const TensorView& q, gpu::Workspace& workspace) {
  TensorView copy = q.contiguous_at(workspace.take<std::byte>(q.elements() * size_of(q.dtype)));
  if (q.shape[0] == 1) copy.strides[0] = 0;  // Ragged sequences all lie in that one row.
  return copy;
}

Placement placement(const TensorView& tensor, Strides planned) {
  return {tensor.shape[0] > 1 ? tensor.strides[0] : 0, planned.token};
}

class CudnnPlan final : public Plan {
 public:
  CudnnPlan(const Request& request, const DeviceInfo& device)
      : Plan(request),
        key_(graph_key(request, device)),
        slots_(slots_of(request, key_)),
        cores_(device.cores) {
    const gpu::CurrentDevice current(key_.device);
    // cuDNN's handles and plans are kept for good, so they must not outlive their context.
    if (!gpu::in_primary_context()) {
      fail<Declined>("this thread has a CUDA context of its own; offered: the primary context");
    }
    context_ = gpu::Context::current();
    gpu::Workspace workspace(nullptr);
    const bool attends = request.batch.size != 0 && request.tensors.q.elements() != 0 &&
                         request.tensors.k.elements() != 0;
    if (attends) {
      if (key_.bias) masking_of(request, key_, *key_.bias, workspace);  // Declines before building.
      graph_ = graph_for(key_);
    }
    workspace = gpu::Workspace(nullptr);
    scratch(workspace);
    workspace_bytes_ = workspace.bytes();
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  std::string describe() const override {
    return concat("cuDNN ", version_text(library().version), ", ", key_.slots, " slots of up to ",
                  key_.max_queries, " queries and ", key_.max_keys, " keys");
  }

 private:
  Scratch scratch(gpu::Workspace& workspace) const {
    Scratch parts;
    for (std::int64_t*& offsets : parts.slots.offsets) {
      offsets = workspace.take<std::int64_t>(key_.slots + 1);
    }
    parts.slots.query_lengths = workspace.take<std::int32_t>(key_.slots);
    parts.slots.key_lengths = workspace.take<std::int32_t>(key_.slots);
    if (graph_ == nullptr) return parts;
    if (key_.bias) parts.masking = masking_of(request(), key_, *key_.bias, workspace);
    if (key_.copies_queries()) parts.queries = room_for_queries(request().tensors.q, workspace);
    parts.for_graph = workspace.take<std::byte>(graph_->workspace_bytes());
    return parts;
  }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    if (graph_ != nullptr) check_strides(tensors, key_);
    const auto& [q, k, v, out, lse] = tensors;
    const gpu::CurrentDevice current(context_);
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    gpu::Workspace workspace(execution.workspace);
    const Scratch parts = scratch(workspace);
    const Results results{gpu::Array::of(out), gpu::Array::of(lse), key_.heads,
                          key_.head_size / Results::kChunkChannels};
    const TensorView& given_q = parts.queries ? parts.queries : q;
    const std::array placements{placement(given_q, key_.given_q()), placement(k, key_.k),
                                placement(v, key_.v), placement(out, key_.out),
                                placement(lse, key_.lse.value_or(Strides{}))};

    launch_prepare({slots_, results, parts.slots, placements, static_cast<int>(key_.slots)}, cores_,
                   stream);
    if (graph_ == nullptr) return;
    if (key_.bias) launch_write_bias(slots_, parts.masking, stream);
    if (parts.queries) {
      launch_copy_queries(
          slots_, parts.masking,
          {gpu::Array::of(q), gpu::Array::of(given_q), results.heads, results.chunks}, stream);
    }
    graph_->execute({{given_q.data, k.data, v.data, out.data, lse.data},
                     parts.slots,
                     parts.masking.bias.data,
                     parts.for_graph},
                    stream);
    if (key_.bias) launch_finish_masked_rows(slots_, parts.masking, results, stream);
    if (slots_.may_overflow) {
      launch_overflow({slots_, gpu::Array::of(q), gpu::Array::of(k), gpu::Array::of(v), results,
                       key_.heads / key_.kv_heads, key_.scale},
                      cores_, stream);
    }
  }

  GraphKey key_;
  Slots slots_;
  int cores_;
  gpu::Context context_;
  std::shared_ptr<const Graph> graph_;  // Null if there are no queries or no keys.
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_plan(const Request& request, const DeviceInfo& device) {
  return std::make_unique<CudnnPlan>(request, device);
}

}  // namespace regard::cudnn
