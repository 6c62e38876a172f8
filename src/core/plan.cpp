#include <atomic>
#include <mutex>
#include <optional>

#include "core/indices.hpp"
#include "core/new_tokens.hpp"
#include "core/snapshot.hpp"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "regard/backend.hpp"

namespace regard {

namespace {

bool same_shape(const TensorView& a, const TensorView& b) {
  return a.rank == b.rank && a.dtype == b.dtype && a.device == b.device && a.shape == b.shape;
}

bool same_array(const TensorView& a, const TensorView& b) {
  return same_shape(a, b) && a.data == b.data && a.strides == b.strides;
}

bool same_side(const Sequences& a, const Sequences& b) {
  return a.max_length == b.max_length && same_array(a.offsets, b.offsets) &&
         same_array(a.starts, b.starts) && same_array(a.lengths, b.lengths);
}

/// The first thing that a schedule depends on in which they differ, or null.
const char* difference(const Request& own, const Request& other) {
  const Batch& a = own.batch;
  const Batch& b = other.batch;
  if (own.config != other.config || own.validate != other.validate) return "configs";
  if (!same_shape(own.tensors.q, other.tensors.q) || !same_shape(own.tensors.k, other.tensors.k))
    return "shapes";
  if (!same_side(a.queries, b.queries) || !same_side(a.keys, b.keys)) return "lengths or bounds";
  if (!same_array(a.block_table, b.block_table)) return "block tables";
  if (a.window != b.window) return "windows";
  const bool same_keys = same_array(a.prefix_ranges, b.prefix_ranges) &&
                         same_array(a.indices, b.indices) && same_array(a.mask, b.mask) &&
                         same_array(a.block_mask, b.block_mask) &&
                         a.block_mask_size == b.block_mask_size;
  return same_keys ? nullptr : "masks, ranges or indices";
}

}  // namespace

struct Plan::Preparation {
  std::atomic<bool> done = false;
  std::mutex mutex{};      // Guards the rest.
  void* memory = nullptr;  // Fixed once it is done.
  Buffer own_memory{};
  std::optional<Snapshot> indices{};  // With `validate`.
};

Plan::Plan(const Request& request)
    : preparation_(std::make_shared<Preparation>()), request_(request) {}

void Plan::run(const Tensors& tensors, const Execution& execution) const {
  check_as_planned(tensors, request_);
  check_arrays(tensors, execution);
  check_indices(request_, execution.stream);
  check_schedule(execution.stream);
  if (tensors.out.elements() != 0) launch(four_axes(tensors), execution);
}

void Plan::step(const Tensors& tensors, const NewTokens& tokens, const Execution& execution) const {
  check_as_planned(tensors, request_);
  Tensors turned = tensors;
  if (tokens.cos && tokens.q_out) turned.q = tokens.q_out;
  if (tokens.cached && prepared()) fail("cached was given, but the plan's lengths are prepared");
  const NewTokens checked = checked_tokens(request_, tensors, tokens);
  check_arrays(turned, execution);
  check_step_indices(request_, checked, execution.stream);
  check_schedule(execution.stream);
  if (tensors.out.elements() == 0) return;
  platform(tensors.q.device).append(request_.batch, four_axes(tensors), checked, execution.stream);
  launch(four_axes(turned), execution);
}

void Plan::prepare(Stream stream) {
  check_indices(request_, stream);
  Preparation& state = *preparation_;
  std::optional<Snapshot> indices;
  if (request_.validate) indices.emplace(request_.batch, stream);
  void* memory = nullptr;
  {
    const std::scoped_lock lock(state.mutex);
    if (state.memory == nullptr && schedule_bytes() != 0) {
      state.own_memory = platform(request_.tensors.q.device).allocate(schedule_bytes());
      state.memory = state.own_memory.get();
    }
    memory = state.memory;
  }
  make_schedule(memory, stream);
  const std::scoped_lock lock(state.mutex);
  state.indices = std::move(indices);
  state.done = true;
}

void Plan::follow(const Plan& leader) {
  if (!leader.prepared()) fail("the plan to follow has not been prepared");
  if (prepared()) fail("a plan that has been prepared cannot follow another");
  if (const char* what = difference(request_, leader.request_))
    fail("a plan cannot follow another, as their ", what, " differ");
  if (selection_->backend != leader.selection_->backend)
    fail("a plan of backend '", selection_->backend, "' cannot follow one of '",
         leader.selection_->backend, "'");
  if (reads_schedule_of(leader)) preparation_ = leader.preparation_;
}

void Plan::keep_schedule_in(void* memory, std::size_t bytes) {
  const std::size_t given = memory == nullptr ? 0 : bytes;
  if (given < schedule_bytes())
    fail("the schedule's memory has ", given, " bytes; the plan needs ", schedule_bytes());
  const std::scoped_lock lock(preparation_->mutex);
  if (prepared()) fail("the plan has been prepared, so its schedule can no longer move");
  preparation_->memory = memory;
}

bool Plan::prepared() const { return preparation_->done; }

void* Plan::schedule() const { return prepared() ? preparation_->memory : nullptr; }

void Plan::check_arrays(const Tensors& tensors, const Execution& execution) const {
  check_outputs(tensors, request_.batch, request_.config.return_lse);
  if (const auto name = takes_unaligned_ ? std::nullopt : first_unaligned(tensors)) {
    fail(*name, " has rows that are not contiguous on a 16-byte boundary, which backend '",
         selection_->backend, "' needs; plan with arrays of this layout");
  }
  const std::size_t given = execution.workspace == nullptr ? 0 : execution.workspace_bytes;
  if (given < least_workspace_bytes()) {
    fail("workspace has ", given, " bytes; the plan needs ", workspace_bytes());
  }
}

void Plan::check_schedule(Stream stream) const {
  if (!request_.validate || !prepared()) return;
  const Snapshot now(request_.batch, stream);
  const std::scoped_lock lock(preparation_->mutex);
  if (preparation_->indices) now.check_same_as(*preparation_->indices);
}

}  // namespace regard
