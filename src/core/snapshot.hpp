// The arrays that a schedule is made from, as they stood at one time.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "regard/request.hpp"

namespace regard {

class Snapshot {
 public:
  /// Arrays on a device cost a sync.
  Snapshot(const Batch& batch, Stream stream);

  /// Names the first entry that has changed since the same plan was prepared.
  void check_same_as(const Snapshot& prepared) const;

 private:
  struct Values {
    std::string_view name;
    std::int64_t columns;  // 0 for an array with one axis.
    std::vector<std::int64_t> entries{};
  };

  std::vector<Values> arrays_;
};

}  // namespace regard
