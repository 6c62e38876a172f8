// A workload's arrays, laid out in one block of memory so that one copy moves them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "regard/measure.hpp"

namespace regard::measuring {

struct Arguments {
  Tensors tensors{};
  Options options{};
};

/// The block holds the options' arrays, then q, k and v, then `out`.
class InputLayout {
 public:
  explicit InputLayout(const Workload& workload);

  const Workload& workload() const { return workload_; }
  const std::vector<SequenceGroup>& sequences() const { return sequences_; }  // One entry each.
  std::size_t bytes() const { return bytes_; }

  /// The arrays of a block at `base`, with q and `out` ragged. Reads no memory.
  Arguments at(void* base, Device device) const;

  /// The same in the form that the call takes them, which may be dense.
  Arguments call_at(void* base, Device device) const;

  /// Writes indices, unit-normal inputs, and NaN in `out` so that a row left unwritten shows.
  void fill(void* host_base) const;

 private:
  /// Its address is an offset into the block.
  TensorView reserve(DType dtype, std::initializer_list<std::int64_t> shape);
  void reserve_fused(std::int64_t tokens);
  std::int64_t shared_blocks(std::int64_t sequence) const;
  void fill_lengths(const Options& options) const;
  void fill_block_table(const TensorView& table) const;
  void fill_sparse_indices(const TensorView& indices) const;

  Workload workload_;
  std::vector<SequenceGroup> sequences_;
  Arguments offsets_;
  std::size_t bytes_ = 0;
};

/// What selection sees of the workload's call.
Config config_of(const Workload& workload);

}  // namespace regard::measuring
