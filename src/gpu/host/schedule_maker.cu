#include "gpu/host/schedule_maker.cuh"

#include <algorithm>
#include <cstdint>

#include "gpu/host/bounds.hpp"
#include "gpu/host/workspace.hpp"
#include "gpu/schedule/preparing.cuh"

namespace regard::gpu {
namespace {

constexpr std::size_t kStaticSharedBytes = 2048;

Kernel preparing(std::size_t shared_bytes) {
  return {reinterpret_cast<const void*>(preparing_kernel<Crew::kThreads>), Crew::kThreads,
          static_cast<int>(shared_bytes)};
}

std::size_t most_shared_bytes() {
  int device = 0;
  int bytes = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "cudaDeviceGetAttribute");
  return bytes - kStaticSharedBytes;
}

/// Rounding up gives each stretch one run beyond its part of those that the whole batch is cut
/// into, and a run is at least an eighth of a share. `prepare` takes no cutting that needs more.
std::int64_t most_slots(const Request& request, const Tile& tile, const Job& job, bool shares) {
  const std::int64_t tiles = most_items(request, tile) / job.parts;
  if (job.batch_invariant)
    return tiles + request.batch.size * kInvariantSplits * divide_up(kThinRows, tile.rows);
  const std::int64_t runs = divide_up(job.blocks * (kPartialRowsPerBlock / kFewestRows), job.parts);
  const std::int64_t strips =
      tile.strip_rows == 0 ? 0 : std::min(tiles * tile.rows / tile.strip_rows, runs);
  return tiles + runs + strips + (shares ? (kShareLevels + 1) * request.batch.size : 0);
}

}  // namespace

ScheduleMaker::ScheduleMaker(const Request& request, const Candidate& candidate,
                             const BackendCosts& costs, const Job& job, int sharing_rows)
    : preparation_{job,
                   candidate.variant->tile,
                   paces_of(request.config, candidate, costs,
                            static_cast<int>(job.multiprocessors)),
                   candidate.cutting.value_or(Cutting{0}),
                   sharing_rows,
                   {}},
      most_shared_bytes_(most_shared_bytes()),
      overlap_(can_overlap(preparing(0))) {
  load_kernel(preparing(most_shared_bytes_));
  const std::int64_t slots = most_slots(request, preparation_.tile, job, sharing_rows != 0);
  preparation_.schedule.most_slots = slots * job.parts > kMostItems ? 0 : static_cast<int>(slots);
  preparation_.schedule.most_sharers = sharing_rows / job.heads;
}

std::size_t ScheduleMaker::bytes() const {
  Preparation measured = preparation_;
  return place(nullptr, measured, measured.notes).global_bytes;
}

void ScheduleMaker::make(void* memory, cudaStream_t stream) const {
  Preparation preparation = preparation_;
  const Room room = place(memory, preparation, preparation.notes);
  launch_kernel(preparing(room.shared_bytes), preparation, {dim3(1), stream, overlap_},
                "launching the kernel that makes a schedule");
}

void ScheduleMaker::lend(void* memory, Job& job) const {
  Notes notes{};
  place(memory, job, notes);
}

ScheduleMaker::Room ScheduleMaker::place(void* memory, Job& job, Notes& notes) const {
  Workspace arrays(memory);
  job.schedule = preparation_.schedule;
  job.schedule.summary = arrays.take<Summary>(1);
  job.schedule.slots = arrays.take<Slot>(job.schedule.most_slots);
  if (job.partials.rows != 0) job.partials.cuts = arrays.take<Cut>(job.batch.size);
  job.partials.sharers = arrays.take<Sharer>(job.schedule.most_sharers);
  if (preparation_.tile.resolved) job.schedule.works = arrays.take<Work>(job.schedule.most_slots);
  std::size_t wanted = 0;
  std::size_t shared_bytes = 0;
  const auto note = [&]<class T>(T*& array, std::int64_t count) {
    wanted += count * sizeof(T);
    if (wanted > most_shared_bytes_) {
      array = arrays.take<T>(count);
    } else {
      shared_bytes = wanted;
    }
  };
  note(notes.words, 2 * std::int64_t{job.batch.size});
  note(notes.outlines, job.batch.size);
  note(notes.shares, job.batch.size);
  return {arrays.bytes(), shared_bytes};
}

}  // namespace regard::gpu
