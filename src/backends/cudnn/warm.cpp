// Building a call's plans for every batch bucket, ahead of their use.
#include "backends/cudnn/backend.hpp"
#include "backends/cudnn/graph_key.hpp"
#include "core/text.hpp"
#include "regard/attention.hpp"
#include "regard/cudnn.hpp"

namespace regard::cudnn {

void warm(const Tensors& tensors, const Options& options, std::int64_t max_batch) {
  if (max_batch < 1 || max_batch > kMostSlots) {
    fail("max_batch is ", max_batch, "; it must be 1 to ", kMostSlots);
  }
  if (!options.backend.empty() && Registry::global().find(options.backend).name() != kName) {
    fail("backend is '", options.backend, "'; only '", kName, "' has plans to warm");
  }
  if (options.validate) fail("validate is true, but warming reads no array");
  Request request = make_request(tensors, options);
  if (tensors.q.elements() == 0 || tensors.k.elements() == 0) {
    fail("q and k have shapes ", shape_of(tensors.q), " and ", shape_of(tensors.k),
         "; warming needs at least one query and one key");
  }
  // These plans are never run, so their index arrays need not match their size.
  for (std::int64_t size = 1; size <= max_batch; size = bucket(size) + 1) {
    request.batch.size = size;
    Registry::global().plan(request, platform(tensors.q.device), {.backend = std::string(kName)});
  }
}

}  // namespace regard::cudnn
