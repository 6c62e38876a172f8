#include "workspace.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/arguments.hpp"
#include "core/text.hpp"

namespace regard::python {
namespace {

struct Block {
  Buffer buffer{};
  std::size_t bytes = 0;
};

/// Idle host workspaces. Fresh pages cost a fault each, which would be much of a short call.
class HostPool {
 public:
  Block take(std::size_t bytes) {
    const auto fit = std::ranges::lower_bound(idle_, bytes, {}, &Block::bytes);
    if (fit == idle_.end()) {
      idle_.back() = {};  // The new block takes the place of the largest.
      sort();
      return {platform(Device{}).allocate(bytes), bytes};
    }
    Block block = std::exchange(*fit, {});
    sort();
    return block;
  }

  void put(Block block) {
    std::size_t total = block.bytes;
    for (const Block& idle : idle_) total += idle.bytes;
    if (total > kMostBytes || block.bytes < idle_.front().bytes) return;
    idle_.front() = std::move(block);
    sort();
  }

 private:
  static constexpr std::size_t kMostBytes = std::size_t{256} << 20U;

  void sort() { std::ranges::sort(idle_, {}, &Block::bytes); }

  std::array<Block, 8> idle_{};  // Smallest first; an unused place has 0 bytes.
};

HostPool& host_pool() {
  static auto* const pool = new HostPool;
  return *pool;
}

bool is_contiguous(const TensorView& view) {
  const TensorView packed = view.contiguous_at(view.data);
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != packed.strides[axis]) return false;
  }
  return true;
}

}  // namespace

Workspace::Workspace(Call& call, nb::handle given, std::size_t bytes)
    : execution_{.stream = call.stream(), .workspace_bytes = bytes} {
  const Array& q = call.first();
  if (!given.is_none()) {
    given_ = import_array("workspace", given, Access::scratch, call.stream());
    call.uses(given_);
    const TensorView& view = given_.view;
    Argument("workspace", view).on(q.view.device);
    if (view.elements() != 0 && !is_contiguous(view)) {
      fail("workspace, of shape ", shape_of(view), ", is not contiguous");
    }
    execution_.workspace = view.data;
    execution_.workspace_bytes = view.elements() * size_of(view.dtype);
  } else if (bytes == 0) {
    return;
  } else if (q.view.device.type == DeviceType::cpu) {
    Block block = host_pool().take(bytes);
    buffer_ = std::move(block.buffer);
    execution_.workspace = buffer_.get();
    execution_.workspace_bytes = block.bytes;
  } else if (q.library == Library::torch) {
    scratch_ = gpu_scratch(q, bytes, call.stream());
    execution_.workspace = scratch_.data;
  } else {
    borrowed_ = call.borrow_bytes("workspace", bytes);
    execution_.workspace = borrowed_.view.data;
  }
}

Workspace::~Workspace() {
  if (buffer_) host_pool().put({std::move(buffer_), execution_.workspace_bytes});
}

void Workspace::check_apart_from(const Array& other) const {
  if (given_.view && other.view)
    Argument("workspace", given_.view).apart_from(other.name, other.view);
}

}  // namespace regard::python
