// A prepared plan's schedule: its size, its making, and handing it to the kernels.
#pragma once

#include <cstddef>

#include "gpu/host/cost.hpp"
#include "gpu/host/runtime.hpp"
#include "gpu/schedule/preparation.cuh"

namespace regard::gpu {

class ScheduleMaker {
 public:
  /// `job` has the grid and the number of partial rows that prepared runs will have.
  ScheduleMaker(const Request& request, const Candidate& candidate, const BackendCosts& costs,
                const Job& job, int sharing_rows);

  /// False if its tickets could pass the kernels' 32-bit counts.
  bool fits() const { return preparation_.schedule.most_slots != 0; }
  std::size_t bytes() const;

  void make(void* memory, cudaStream_t stream) const;

  /// Points a job that has its workspace at the schedule.
  void lend(void* memory, Job& job) const;

 private:
  struct Room {
    std::size_t global_bytes;
    std::size_t shared_bytes;
  };

  /// Gives the job its arrays, and the kernel those notes that shared memory cannot hold.
  Room place(void* memory, Job& job, Notes& notes) const;

  Preparation preparation_;
  std::size_t most_shared_bytes_;
  bool overlap_;
};

}  // namespace regard::gpu
