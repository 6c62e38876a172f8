// An attention kernel as a plan runs it: after the listing of keys, and before their joining.
#pragma once

#include <cstddef>
#include <string>

#include "gpu/host/cost.hpp"
#include "gpu/host/runtime.hpp"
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
    Kernel kernel;  // Loaded.
    int resident;   // Blocks that the device should run at once.
    bool overlap;   // As in `Launch`.
  };

  /// In the current context. Throws `Declined` for a batch beyond the kernels' 32-bit counts.
  Passes(const Request& request, const Candidate& candidate, const Grid& grid);

  const Context& context() const { return context_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }
  std::string describe() const;

  /// All but what a run's own arrays and stream decide.
  const Job& job() const { return job_; }

  /// Gives a copy of `job` the rest, and lists its keys.
  void begin(const Request& request, const Tensors& tensors, const Execution& execution,
             Job& job) const;

  /// Launches the kernel, whose `Params` are a `Job` that has begun, and joins its results.
  template <class Params>
  void attend(const Params& params, const Execution& execution) const {
    const auto stream = static_cast<cudaStream_t>(execution.stream);
    launch_kernel(grid_.kernel, params, {dim3(job_.blocks), stream, grid_.overlap, job_.paired},
                  "launching the attention kernel");
    if (job_.partials.rows != 0 && !params.joins) join(params, stream);
  }

 private:
  /// Gives `job` its arrays in a workspace, and returns their size.
  std::size_t place(const Request& request, void* memory, Job& job) const;
  void join(const Problem& problem, cudaStream_t stream) const;

  Context context_ = Context::current();
  Candidate candidate_;
  Grid grid_;
  Job job_;
  bool passes_overlap_ = false;
  std::size_t workspace_bytes_;
};

}  // namespace regard::gpu
