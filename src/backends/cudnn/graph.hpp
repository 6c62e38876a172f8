// Built cuDNN plans, called graphs here to tell them from Regard's own plans.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/cudnn/graph_key.hpp"

namespace regard::cudnn {

/// The arrays in which each slot has an offset.
enum Operand : std::uint8_t { kQueries, kKeys, kValues, kOut, kLse, kOperands };

/// The device arrays that describe a batch to cuDNN.
struct SlotArrays {
  std::array<std::int64_t*, kOperands> offsets;  // Each [slots + 1], in elements.
  std::int32_t* query_lengths;                   // [slots]
  std::int32_t* key_lengths;                     // [slots]
};

/// Device addresses for one run.
struct Arguments {
  std::array<void*, kOperands> operands;
  SlotArrays slots;
  void* bias;
  void* workspace;
};

/// Its device must be current.
class Graph {
 public:
  virtual ~Graph() = default;

  virtual std::size_t workspace_bytes() const = 0;
  virtual void execute(const Arguments& arguments, Stream stream) const = 0;
};

/// From the cache, or built now. Throws `Declined` with cuDNN's reason.
std::shared_ptr<const Graph> graph_for(const GraphKey& key);

std::int64_t graphs_built();

}  // namespace regard::cudnn
