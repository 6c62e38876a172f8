// An attention kernel as a plan runs it: after keys are listed or tiles marked, and before joining.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "gpu/host/cost.hpp"
#include "gpu/host/runtime.hpp"
#include "gpu/host/schedule_maker.cuh"
#include "gpu/schedule/job.cuh"
#include "regard/backend.hpp"

namespace regard::gpu {

/// An axis that is never stepped along may have any stride, so it is given 0.
Array rows_of(const TensorView& tensor);

/// A counter that only launches in this stream's order use: one for each stream, and one for each
/// stream within each graph capture, since a graph may be replayed anywhere. So a plan needs no
/// workspace and may run on many streams at once. Null once the context's pool is spent.
TicketCounter* ticket_counter(const Context& context, cudaStream_t stream);

class Passes {
 public:
  struct Grid {
    Kernel kernel;          // Loaded.
    int resident;           // Blocks that the device should run at once.
    bool overlap;           // As in `Launch`.
    int key_alignment = 1;  // As in `Job`.
  };

  /// In the current context. Throws `Declined` for a batch beyond the kernels' 32-bit counts.
  Passes(const Request& request, const Candidate& candidate, const BackendCosts& costs,
         const Grid& grid);

  const Context& context() const { return context_; }
  const Variant& variant() const { return *candidate_.variant; }
  bool runs_as(const Passes& other) const {
    return candidate_.variant == other.candidate_.variant &&
           candidate_.split == other.candidate_.split;
  }
  std::size_t schedule_bytes() const { return maker_ ? maker_->bytes() : 0; }
  std::size_t workspace_bytes(bool prepared) const { return spread(prepared).workspace_bytes; }
  std::size_t workspace_bytes() const {
    return std::max(workspace_bytes(false), workspace_bytes(true));
  }
  std::string describe(bool prepared) const;

  /// All but what a run's own arrays, stream and schedule decide.
  const Job& job() const { return job_; }

  void prepare(void* schedule, Stream stream) const;

  /// Gives a copy of `job` the rest, and lists its keys or marks its tiles. `schedule` is null if
  /// there is none.
  void begin(const Request& request, const Tensors& tensors, const Execution& execution,
             void* schedule, Job& job) const;

  /// Launches the kernel, whose `Params` are a `Job` that has begun, and joins its results.
  template <class Params>
  void attend(const Params& params, const Execution& execution) const {
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    launch_kernel(grid_.kernel, params, {dim3(params.blocks), stream, grid_.overlap, job_.paired},
                  "launching the attention kernel");
    if (params.partials.rows != 0 && !params.joins) join(params, stream);
  }

 private:
  /// How the work lies over the device.
  struct Spread {
    int blocks;
    int fixed_splits;
    int partial_rows;
    bool draws;  // Its blocks need a counter of tickets.
    std::size_t workspace_bytes;
  };

  const Spread& spread(bool prepared) const { return prepared && maker_ ? prepared_ : unprepared_; }

  /// For keys that are cut into at most `splits` runs, and `sharing` more partial rows.
  Spread make_spread(const Request& request, std::int64_t splits, std::int64_t sharing,
                     bool prepared) const;

  /// Gives `job` a spread and its arrays in a workspace, and returns their size.
  static std::size_t place(const Request& request, const Spread& spread, void* memory, Job& job);
  void join(const Job& job, cudaStream_t stream) const;

  Context context_ = Context::current();
  Candidate candidate_;
  Grid grid_;
  Job job_;
  bool passes_overlap_ = false;
  Spread unprepared_{};
  Spread prepared_{};
  std::optional<ScheduleMaker> maker_;
};

}  // namespace regard::gpu
