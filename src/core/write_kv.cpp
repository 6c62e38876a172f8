#include "regard/write_kv.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/arguments.hpp"
#include "core/indices.hpp"
#include "core/scalar.hpp"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "regard/platform.hpp"

namespace regard {
namespace {

constexpr std::int64_t kAny = Argument::kAny;

void check_arrays(const CacheWrite& write) {
  const TensorView& k = write.k;
  const TensorView& cache = write.k_cache;
  EnumSet<DType> inputs = kRealDTypes;
  if (is_fp8(cache.dtype)) inputs.insert(cache.dtype);
  const Argument new_keys("k", k);
  new_keys.on(k.device).of(inputs).shaped({kAny, kAny, kAny}, "[tokens, kv_heads, size]");
  Argument("v", write.v)
      .on(k.device)
      .of({k.dtype})
      .shaped({k.shape[0], k.shape[1], kAny}, "k's leading axes");
  Argument("slots", write.slots).on(k.device).of(kIndexDTypes).shaped({k.shape[0]}, "[tokens]");

  const Argument keys("k_cache", cache);
  keys.on(k.device).of(cache_dtypes(k.dtype));
  keys.shaped({kAny, kAny, k.shape[1], k.shape[2]}, "[blocks, block_size, kv_heads, head_size]");
  const Argument values("v_cache", write.v_cache);
  values.on(k.device).of({cache.dtype});
  values.shaped({cache.shape[0], cache.shape[1], k.shape[1], write.v.shape[2]},
                "[blocks, block_size, kv_heads, value_size]");
  new_keys.rows_within_limits();
  keys.rows_within_limits(/*paged=*/true);
  for (const Argument& output : {keys, values}) {
    output.writable().apart_from("k", k).apart_from("v", write.v).apart_from("slots", write.slots);
  }
}

/// A latent cache holds its values inside its keys, so writing the keys writes both.
bool is_latent(const CacheWrite& write) {
  return values_lie_in_keys({.k = write.k_cache, .v = write.v_cache}) &&
         (write.k.shape[0] == 0 || values_lie_in_keys({.k = write.k, .v = write.v}));
}

void check_slots(const TensorView& slots, std::int64_t capacity) {
  std::vector<std::pair<std::int64_t, std::int64_t>> taken;
  for (std::int64_t token = 0; token < slots.shape[0]; ++token) {
    const std::int64_t slot = index_at(slots, token);
    if (slot < -1 || slot >= capacity) {
      fail("slots[", token, "] is ", slot, ", but the cache has ", capacity,
           " slots; -1 skips a token");
    }
    if (slot >= 0) taken.emplace_back(slot, token);
    if (std::ssize(taken) > capacity) break;  // Two of these are the same.
  }
  std::sort(taken.begin(), taken.end());
  const auto twin = std::adjacent_find(
      taken.begin(), taken.end(), [](const auto& a, const auto& b) { return a.first == b.first; });
  if (twin != taken.end()) {
    fail("slots[", twin->second, "] and slots[", std::next(twin)->second, "] are both ",
         twin->first, ", so one token would be lost");
  }
}

}  // namespace

void write_kv(const CacheWrite& write, Stream stream) {
  check_arrays(write);
  const Device device = write.k.device;
  CacheWrite checked = write;
  checked.k_scale = checked_scale("k_scale", write.k_scale, write.k.shape[1], device);
  checked.v_scale = checked_scale("v_scale", write.v_scale, write.k.shape[1], device);
  if (is_fp8(write.k.dtype) && !(write.k_scale.is_identity() && write.v_scale.is_identity())) {
    fail("k_scale or v_scale was given, but k has dtype ", write.k.dtype,
         " and is stored as it is");
  }
  if (is_latent(write)) {
    if (write.k_scale.value != write.v_scale.value ||
        write.k_scale.per_head.data != write.v_scale.per_head.data) {
      fail("v_scale differs from k_scale, but v_cache is a view of k_cache");
    }
    checked.v.shape[2] = checked.v_cache.shape[3] = 0;
  } else {
    Argument("v_cache", write.v_cache).apart_from("k_cache", write.k_cache);
  }
  if (device.type == DeviceType::cpu || write.validate) {
    check_scale_values("k_scale", checked.k_scale, stream);
    check_scale_values("v_scale", checked.v_scale, stream);
    check_slots(HostMirror(stream).of(write.slots),
                write.k_cache.shape[0] * write.k_cache.shape[1]);
  }
  if (write.k.shape[0] * write.k.shape[1] != 0) platform(device).write_kv(checked, stream);
}

}  // namespace regard
