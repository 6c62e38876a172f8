// A plan's staged keys: whether it has any, their room in its workspace, and their copying.
#pragma once

#include <cstddef>

#include "backends/hopper/params.cuh"
#include "gpu/host/cost.hpp"
#include "gpu/host/runtime.hpp"

namespace regard::hopper {

class Stager {
 public:
  /// In the current context.
  Stager(const Request& request, const Candidate& candidate, TileShape shape);

  /// 0 if nothing is staged.
  std::size_t bytes() const;

  CUtensorMap make_map(void* anchor) const;

  /// For `params` that have begun. It gives them their `staging`, in `memory`.
  void stage(void* memory, Params& params, cudaStream_t stream) const;

 private:
  std::size_t place(void* memory, Staging& staging) const;

  TileShape shape_;
  std::int64_t sequences_;
  Staging staging_{};
  Kernel kernel_{};
  int blocks_ = 0;
};

}  // namespace regard::hopper
