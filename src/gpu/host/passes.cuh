// The kernels that run before and after an attention kernel, and the workspace that they share
// with it. `Params` is that kernel's, in either backend.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "gpu/host/workspace.hpp"
#include "gpu/schedule/combine.cuh"
#include "gpu/schedule/key_lists.cuh"
#include "regard/backend.hpp"

namespace regard::gpu {

class Passes {
 public:
  /// Loads the kernels on the current device. With no `partial_rows`, keys are never split.
  Passes(const Request& request, int partial_rows) : partial_rows_(partial_rows) {
    if (splits()) can_wait_ = load_combine();
    if (request.batch.indices) can_wait_ = load_key_lists();
    workspace_bytes_ = place(request, nullptr).bytes;
  }

  bool splits() const { return partial_rows_ != 0; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// Gives `params` its arrays in the workspace, and makes the lists of keys.
  template <class Params>
  void before(const Request& request, Params& params, const Execution& execution) const {
    const Arrays arrays = place(request, execution.workspace);
    params.partials = arrays.partials;
    params.lists = arrays.lists;
    if (request.batch.indices && params.batch.size != 0) {
      launch_key_lists(params.lists, params.batch, params.visibility, request.batch.indices,
                       static_cast<cudaStream_t>(execution.stream), can_wait_);
    }
  }

  struct Joining {
    bool vector_rows;  // As in `Combine`.
    bool overlap;      // The attention kernel admits later grids.
  };

  /// Joins the partial results, if there can be any.
  template <class Params>
  void after(const Params& params, cudaStream_t stream, Joining how) const {
    if (!splits() || params.batch.size == 0) return;
    launch_combine({params.partials, params.batch, params.out, params.lse, params.sinks,
                    params.v_scale, params.heads, params.group, params.value_size, how.vector_rows},
                   stream, how.overlap && can_wait_);
  }

 private:
  struct Arrays {
    Partials partials;
    KeyLists lists;
    std::size_t bytes;
  };

  Arrays place(const Request& request, void* memory) const {
    Workspace workspace(memory);
    const Partials partials = Partials::in(workspace, static_cast<int>(request.batch.size),
                                           partial_rows_, request.config.value_size);
    const KeyLists lists = KeyLists::in(workspace, request);
    return {partials, lists, workspace.bytes()};
  }

  int partial_rows_;
  bool can_wait_ = false;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace regard::gpu
