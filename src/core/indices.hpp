// Checks of what the index arrays hold.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "regard/platform.hpp"
#include "regard/request.hpp"

namespace regard {

/// Host copies of device arrays, alive as long as it is.
class HostMirror {
 public:
  explicit HostMirror(Stream stream) : stream_(stream) {}

  /// An array that is on the host, or absent, is returned as it is. Others cost a sync.
  TensorView of(const TensorView& tensor);

  /// The batch with its index arrays on the host.
  Batch of(Batch batch);

 private:
  Stream stream_;
  std::vector<std::vector<std::byte>> copies_;
};

/// Names the first entry of a scale's array that is not positive and finite.
void check_scale_values(std::string_view name, const KvScale& scale, Stream stream);

/// Indices on the host are always checked; those on a device only with `validate`.
bool checks_indices(const Request& request);

/// Names the first bad offset, length, block, range or key position, if it checks them.
void check_indices(const Request& request, Stream stream);

}  // namespace regard
