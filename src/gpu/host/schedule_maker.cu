#include "gpu/host/schedule_maker.cuh"

#include <algorithm>
#include <cstdint>

#include "gpu/host/bounds.hpp"
#include "gpu/host/workspace.hpp"
#include "gpu/schedule/preparing.cuh"

namespace regard::gpu {
namespace {

/// What every GPU gives a block without being asked, less the kernel's static part.
constexpr std::size_t kMostSharedBytes = 46 * 1024;
constexpr std::size_t kWordBytes = 2 * sizeof(Crew::Count);

Kernel preparing(std::size_t shared_bytes) {
  return {reinterpret_cast<const void*>(preparing_kernel<Crew::kThreads>), Crew::kThreads,
          static_cast<int>(shared_bytes)};
}

Paces paces_of(const Config& config, const Candidate& candidate, const BackendCosts& backend,
               const Job& job) {
  const auto& [name, kernel, tile, paired, costs] = *candidate.variant;
  const double loads = load_cost(config, candidate);
  const double rows = std::min<double>(
      tile.rows, static_cast<double>(job.batch.mean_queries()) * job.rows_per_token.value);
  return {.alone = static_cast<float>(costs.alone * costs.per_key_tile + loads),
          .full = static_cast<float>(costs.per_key_tile + loads),
          .memory = static_cast<float>(costs.per_megabyte / 1e6 * key_bytes(config) * tile.keys /
                                       job.parts),
          .joining = static_cast<float>(backend.joining),
          .item = static_cast<float>(costs.per_item + partial_cost(backend, tile, rows))};
}

/// Rounding up gives each stretch one run beyond its part of those that the whole batch is cut
/// into, and a run is at least the fraction of a share that `RunLengths` gives the fewest rows.
std::int64_t most_slots(const Request& request, const Tile& tile, const Job& job, bool shares) {
  const std::int64_t tiles = most_items(request, tile) / job.parts;
  if (job.batch_invariant)
    return tiles + request.batch.size * kInvariantSplits * divide_up(kThinRows, tile.rows);
  const std::int64_t runs = divide_up(job.blocks * (kPartialRowsPerBlock / kFewestRows), job.parts);
  return tiles + runs + (shares ? (kShareLevels + 1) * request.batch.size : 0);
}

}  // namespace

ScheduleMaker::ScheduleMaker(const Request& request, const Candidate& candidate,
                             const BackendCosts& costs, const Job& job, int sharing_rows)
    : preparation_{job,
                   candidate.variant->tile,
                   paces_of(request.config, candidate, costs, job),
                   sharing_rows,
                   nullptr,
                   nullptr},
      overlap_(can_overlap(preparing(0))) {
  const std::int64_t slots = most_slots(request, preparation_.tile, job, sharing_rows != 0);
  preparation_.schedule.most_slots = slots * job.parts > kMostItems ? 0 : static_cast<int>(slots);
  preparation_.schedule.most_sharers = sharing_rows / job.heads;
}

std::size_t ScheduleMaker::bytes() const {
  Preparation measured = preparation_;
  return place(nullptr, measured, measured.words, measured.outlines);
}

void ScheduleMaker::make(void* memory, cudaStream_t stream) const {
  Preparation preparation = preparation_;
  place(memory, preparation, preparation.words, preparation.outlines);
  const std::size_t each = (preparation.words == nullptr ? kWordBytes : 0) +
                           (preparation.outlines == nullptr ? sizeof(Outline) : 0);
  launch_kernel(preparing(each * preparation.batch.size), preparation, {dim3(1), stream, overlap_},
                "launching the kernel that makes a schedule");
}

void ScheduleMaker::lend(void* memory, Job& job) const {
  Crew::Count* words = nullptr;
  Outline* outlines = nullptr;
  place(memory, job, words, outlines);
}

std::size_t ScheduleMaker::place(void* memory, Job& job, unsigned long long*& words,
                                 Outline*& outlines) const {
  Workspace arrays(memory);
  job.schedule = preparation_.schedule;
  job.schedule.summary = arrays.take<Summary>(1);
  job.schedule.slots = arrays.take<Slot>(job.schedule.most_slots);
  if (job.partials.rows != 0) job.partials.cuts = arrays.take<Cut>(job.batch.size);
  job.partials.sharers = arrays.take<Sharer>(job.schedule.most_sharers);
  const std::size_t size = job.batch.size;
  if (size * kWordBytes > kMostSharedBytes) words = arrays.take<Crew::Count>(2 * job.batch.size);
  if (size * (kWordBytes + sizeof(Outline)) > kMostSharedBytes)
    outlines = arrays.take<Outline>(job.batch.size);
  return arrays.bytes();
}

}  // namespace regard::gpu
