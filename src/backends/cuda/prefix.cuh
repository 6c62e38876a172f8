// `prefix_ranges`: a query also sees each range that it stands in.
#pragma once

#include "backends/cuda/params.cuh"

namespace regard::cuda {

/// The keys that some query at positions `first` to `last` sees. A range that holds a query touches
/// that query's band, so together they are one run.
__device__ inline KeyRange seen_with_prefixes(const Params& params, int sequence, int first,
                                              int last, int keys) {
  KeyRange seen = params.band.seen_by_any(first, last, keys);
  const Array& ranges = params.options.prefix_ranges;
#pragma unroll 1
  for (int n = 0; n < params.options.prefix_count; ++n) {
    const std::int64_t begin = max(ranges.index(ranges.at(sequence, n, 0)), std::int64_t{0});
    const std::int64_t end = min(ranges.index(ranges.at(sequence, n, 1)), std::int64_t{keys});
    if (begin < end && begin <= last && first < end) {
      seen = {min(seen.begin, static_cast<int>(begin)), max(seen.end, static_cast<int>(end))};
    }
  }
  return seen;
}

}  // namespace regard::cuda
