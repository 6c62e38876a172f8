#include "core/indices.hpp"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "regard/backend.hpp"

namespace regard {

void Plan::run(const Tensors& tensors, const Execution& execution) const {
  check_as_planned(tensors, request_);
  check_outputs(tensors, request_.batch, request_.config.return_lse);
  if (const auto name = takes_unaligned_ ? std::nullopt : first_unaligned(tensors)) {
    fail(*name, " has rows that are not contiguous on a 16-byte boundary, which backend '",
         selection_->backend, "' needs; plan with arrays of this layout");
  }
  const std::size_t given = execution.workspace == nullptr ? 0 : execution.workspace_bytes;
  if (given < workspace_bytes()) {
    fail("workspace has ", given, " bytes; the plan needs ", workspace_bytes());
  }
  check_indices(request_, execution.stream);
  if (tensors.out.elements() != 0) launch(four_axes(tensors), execution);
}

}  // namespace regard
