#include <cstdint>
#include <cstring>

#include "core/scalar.hpp"
#include "platform/cpu/operations.hpp"

namespace regard {
namespace {

void write_cache(const TensorView& rows, const TensorView& cache, const TensorView& slots,
                 const KvScale& scale) {
  const std::int64_t size = rows.shape[2];
  const bool verbatim = rows.dtype == cache.dtype && scale.is_identity() && rows.strides[2] == 1 &&
                        cache.strides[3] == 1;
#pragma omp parallel for if (rows.elements() > kParallelElements)
  for (std::int64_t token = 0; token < rows.shape[0]; ++token) {
    const std::int64_t slot = index_at(slots, token);
    if (slot < 0 || size == 0) continue;
    const std::int64_t block = slot / cache.shape[1];
    const std::int64_t offset = slot % cache.shape[1];
    for (std::int64_t head = 0; head < rows.shape[1]; ++head) {
      if (verbatim) {
        std::memcpy(cache.at(block, offset, head), rows.at(token, head),
                    size * size_of(rows.dtype));
        continue;
      }
      const double divisor = scale_at(scale, head);
      for (std::int64_t c = 0; c < size; ++c) {
        const double stored = real_at(rows, token, head, c) / divisor;
        store_real(cache.at(block, offset, head, c), cache.dtype, stored);
      }
    }
  }
}

}  // namespace

void write_kv_on_cpu(const CacheWrite& write) {
  write_cache(write.k, write.k_cache, write.slots, write.k_scale);
  write_cache(write.v, write.v_cache, write.slots, write.v_scale);
}

}  // namespace regard
