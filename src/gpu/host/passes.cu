#include "gpu/host/passes.cuh"

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "core/integers.hpp"
#include "core/strides.hpp"
#include "gpu/host/bounds.hpp"
#include "gpu/host/marker.cuh"
#include "gpu/host/workspace.hpp"
#include "gpu/schedule/joining.cuh"
#include "gpu/schedule/listing.cuh"

namespace regard::gpu {
namespace {

/// So small, and with no shared memory, that a block can start beside the attention kernel's.
constexpr int kJoiningWarps = 4;
constexpr int kListingThreads = 512;

Kernel joining() {
  return {reinterpret_cast<const void*>(join_kernel<kJoiningWarps>), kJoiningWarps * kWarpSize};
}

Kernel listing() {
  return {reinterpret_cast<const void*>(listing_kernel<kListingThreads>), kListingThreads};
}

int counted(std::int64_t count, std::int64_t most, std::string_view what) {
  if (count > most) fail<Declined>(count, ' ', what, " are not supported; offered: up to ", most);
  return static_cast<int>(count);
}

ScoreOptions score_options(const Config& config, const Batch& batch) {
  const auto covered = [&](int axis) {
    return static_cast<int>(std::min<std::int64_t>(batch.mask.shape[axis], kMaxTokens));
  };
  const DType entry = batch.mask.dtype;
  const bool any =
      batch.softcap != 0 || batch.alibi_slopes || (batch.mask && entry != DType::boolean);
  const bool copied = batch.mask.strides[3] == 1 && !config.use_sparse &&
                      (entry == DType::boolean || entry == config.dtype);
  const auto scale = static_cast<float>(batch.scale * batch.k_scale.value);
  const Array mask = batch.mask.elements() == 0 ? Array{} : Array::of(batch.mask);
  auto starts = reinterpret_cast<std::int64_t>(mask.data);
  std::int64_t extent = size_of(entry);
  for (int axis = 0; axis < 4; ++axis) {
    if (axis < 3) starts |= mask.strides[axis];
    extent += std::max<std::int64_t>(mask.strides[axis], 0) * (batch.mask.shape[axis] - 1);
  }
  return {.scaling = Scaling::of(scale, any),
          .any = any,
          .softcap = static_cast<float>(batch.softcap),
          .inverse_softcap = batch.softcap == 0 ? 0 : static_cast<float>(1 / batch.softcap),
          .k_scale = {scale, Array::of(batch.k_scale.per_head)},
          .alibi_slopes = Array::of(with_rank(batch.alibi_slopes, 2)),
          .mask = mask,
          .mask_queries = covered(2),
          .mask_keys = covered(3),
          .copied_bytes = copied ? static_cast<int>(size_of(entry)) : 0,
          .mask_aligned = starts % 16 == 0,
          .mask_end = mask ? mask.data + extent : nullptr};
}

int table_lines(const Batch& batch) {
  constexpr std::int64_t kMostLines = 2048;
  const TensorView& table = batch.block_table;
  if (!table || table.strides[1] != 1) return 0;
  const std::int64_t lines = divide_up(table.shape[1] * size_of(table.dtype), kLineBytes);
  return static_cast<int>(std::min(lines, kMostLines / std::max<std::int64_t>(batch.size, 1)));
}

Job make_job(const Request& request, const Variant& variant) {
  const auto& [config, batch, tensors, validate] = request;
  const Tile& tile = variant.tile;
  Job job{};
  job.batch = BatchSpans::of(batch);
  job.heads = config.num_heads;
  job.kv_heads = config.num_kv_heads;
  job.group = config.num_heads / config.num_kv_heads;
  job.head_size = config.head_size;
  job.value_size = config.value_size;
  job.latent = config.use_mla;
  job.vector_rows = !tile.support.has(Feature::unaligned) && size_of(config.dtype) == 2;
  job.rows_per_token = Divisor::of(rows_per_token(config, tile));
  job.visibility = Visibility::of(request);
  job.pages = Pages::of(batch, tensors.k);
  job.sinks = Array::of(batch.sinks);
  job.v_scale = Scale::of(batch.v_scale);
  job.scores = score_options(config, batch);
  job.block_mask = BlockMask::of(batch);
  job.head_parts = head_parts(config, tile);
  job.parts = job.head_parts * value_slices(config, tile);
  job.each_slot = Divisor::of(job.parts);
  job.table_lines = table_lines(batch);
  job.paired = variant.paired;
  job.batch_invariant = config.batch_invariant;
  job.marks = plan_marks(request, tile, job);
  return job;
}

}  // namespace

Array rows_of(const TensorView& tensor) {
  Array array = Array::of(tensor);
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.shape[axis] <= 1 || tensor.elements() == 0) array.strides[axis] = 0;
  }
  return array;
}

Passes::Passes(const Request& request, const Candidate& candidate, const BackendCosts& costs,
               const Grid& grid)
    : candidate_(candidate), grid_(grid), job_(make_job(request, *candidate.variant)) {
  const Tile& tile = candidate.variant->tile;
  job_.key_alignment = grid.key_alignment;
  job_.multiprocessors = grid.resident / tile.blocks_per_sm;
  unprepared_ = make_spread(request, candidate.split ? most_splits(request, tile) : 1, 0, false);
  if (follows_schedules(request, tile)) {
    // Deciding on splits costs a prepared run nothing, so a decoding step always leaves it open.
    const bool open = candidate.split || may_be_decoding(request);
    const std::int64_t sharing =
        open ? sharing_rows(request, tile, tile.rows << (job_.paired ? 1 : 0)) : 0;
    prepared_ = make_spread(request, open ? most_splits(request, tile) : 1, sharing, true);
    Job job = job_;
    place(request, prepared_, nullptr, job);
    maker_.emplace(request, candidate, costs, job, static_cast<int>(sharing));
    if (!maker_->fits()) maker_.reset();
  }
  for (const auto& [used, kernel] :
       {std::pair(unprepared_.partial_rows != 0 || prepared_.partial_rows != 0, joining()),
        std::pair(request.config.use_sparse, listing()),
        std::pair(job_.marks.count() != 0, marking_kernel())}) {
    if (!used) continue;
    load_kernel(kernel);
    passes_overlap_ = can_overlap(kernel);
  }
}

Passes::Spread Passes::make_spread(const Request& request, std::int64_t splits,
                                   std::int64_t sharing, bool prepared) const {
  constexpr std::int64_t kMostPartialRows = 1 << 26;  // A warp sums 32 such counts in 32 bits.
  const Tile& tile = variant().tile;
  const std::int64_t items = most_items(request, tile);
  counted(std::max(job_.batch_invariant ? items * splits : items,
                   request.batch.queries.tokens * job_.rows_per_token.value),
          kMostItems, "query tiles");
  const int team = job_.paired ? 2 : 1;
  const int strips = prepared && tile.strip_rows != 0 ? tile.rows / tile.strip_rows : 1;
  Spread spread{team * static_cast<int>(std::clamp<std::int64_t>(items * splits * strips, 1,
                                                                 grid_.resident / team))};
  if (!prepared) spread.fixed_splits = fixed_splits(request, tile, splits, spread.blocks);
  if (spread.fixed_splits != 1) {
    const std::int64_t rows = partial_rows(request, tile, splits, spread.blocks, sharing);
    // Only splitting suffers from too few, unless the result must be invariant.
    spread.partial_rows =
        counted(prepared && !job_.batch_invariant ? std::min(rows, kMostPartialRows) : rows,
                kMostPartialRows, "partial results");
  }
  spread.draws =
      spread.fixed_splits != 1 && (spread.partial_rows != 0 || team * items > spread.blocks);
  Job measured = job_;
  spread.workspace_bytes = place(request, spread, nullptr, measured);
  return spread;
}

std::string Passes::describe(bool prepared) const {
  return concat("tile ", variant().name, ", on ", spread(prepared).blocks, " blocks",
                spread(prepared).partial_rows != 0 ? ", keys split as needed" : "");
}

void Passes::prepare(void* schedule, Stream stream) const {
  const CurrentDevice current(context_);
  if (maker_) maker_->make(schedule, static_cast<cudaStream_t>(stream));
}

std::size_t Passes::place(const Request& request, const Spread& spread, void* memory, Job& job) {
  job.blocks = spread.blocks;
  job.fixed_splits = spread.fixed_splits;
  Workspace workspace(memory);
  if (const int rows = spread.partial_rows; rows != 0) {
    const int pitch = ceil_div(job.value_size, 4) * 4;
    job.partials = {workspace.take<Cut>(job.batch.size), workspace.take<RowSum>(rows),
                    workspace.take<float>(std::int64_t{rows} * pitch), rows, pitch};
  }
  if (request.batch.indices) {
    const std::int64_t tokens = query_tokens(request);
    const std::int64_t length = request.batch.indices.shape[2];
    job.lists = {workspace.take<int>(tokens * length + 1), workspace.take<int>(tokens),
                 static_cast<int>(length)};
  }
  if (job.marks.count() != 0) job.marks.data = workspace.take<std::uint8_t>(job.marks.count());
  return workspace.bytes();
}

void Passes::begin(const Request& request, const Tensors& tensors, const Execution& execution,
                   void* schedule, Job& job) const {
  const auto stream = static_cast<cudaStream_t>(execution.stream);
  job.q = rows_of(tensors.q);
  job.k = rows_of(tensors.k);
  job.v = rows_of(tensors.v);
  job.out = rows_of(tensors.out);
  job.lse = Array::of(tensors.lse);
  place(request, spread(schedule != nullptr), execution.workspace, job);
  if (schedule != nullptr && maker_) maker_->lend(schedule, job);
  if (spread(schedule != nullptr).draws) job.counter = ticket_counter(context_, stream);
  job.joins = variant().tile.joins && job.partials.rows != 0 && job.counter != nullptr;
  if (job.marks.count() != 0)
    make_marks(request.batch, variant().tile, job, stream, passes_overlap_);
  if (!request.batch.indices || job.batch.size == 0) return;
  launch_kernel(listing(),
                Listing{job.lists, job.batch, job.visibility, Array::of(request.batch.indices)},
                {grid_size(job.batch.size, job.batch.mean_queries()), stream, passes_overlap_},
                "launching the kernel that lists keys");
}

void Passes::join(const Job& job, cudaStream_t stream) const {
  // A small batch gets a warp for each narrow slice; a large one, about as many as a GPU holds.
  constexpr std::int64_t kFewBlocks = 256;
  constexpr std::int64_t kManyBlocks = 1024;
  const std::int64_t groups = ceil_div(job.batch.size, kWarpSize);
  const std::int64_t rows = std::int64_t{job.batch.mean_queries()} * job.batch.size;
  const std::int64_t values = rows * job.heads * job.partials.pitch / kJoiningWarps;
  const std::int64_t blocks =
      std::max(std::min(values / 32, kFewBlocks), std::min(values / 128, kManyBlocks));
  launch_kernel(joining(), job, {grid_size(groups, blocks / groups), stream, passes_overlap_},
                "launching the kernel that joins split keys");
}

}  // namespace regard::gpu
