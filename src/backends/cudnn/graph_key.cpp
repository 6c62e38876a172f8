#include "backends/cudnn/graph_key.hpp"

#include <algorithm>
#include <bit>
#include <string_view>

#include "core/devices.hpp"
#include "core/text.hpp"

namespace regard::cudnn {
namespace {

constexpr int kTokenAxis = 1;
constexpr int kHeadAxis = 2;
constexpr std::int64_t kRowAlignment = 8;  // 16 bytes of either dtype.
/// cuDNN scales a row's largest score apart from the rest. From about 2^24 on, the rounding error
/// between the two overflows a weight. This leaves room for dot products of 2^13.
constexpr float kLargestScale = 1024;
/// A key must stay hidden even if it is given the lowest float before the scale is applied.
constexpr float kSmallestScale = 0x1p-100F;

/// `row` is the elements of one head of one token. An absent array will be allocated row-major,
/// and an axis of one entry may have any stride, even one that cuDNN would refuse.
Strides strides_of(std::string_view name, const TensorView& tensor, int heads, std::int64_t row) {
  Strides strides{heads * row, row};
  if (!tensor || tensor.elements() == 0) return strides;
  const std::int64_t token = tensor.strides[kTokenAxis];
  if (tensor.shape[kTokenAxis] > 1 || (token > 0 && token % kRowAlignment == 0)) {
    strides.token = token;
  }
  if (heads > 1) strides.head = tensor.strides[kHeadAxis];
  if (strides.token <= 0 || strides.head <= 0) {
    fail<Declined>(name, " has token stride ", strides.token, " and head stride ", strides.head,
                   "; cuDNN needs positive strides");
  }
  // cuDNN finds a head by a 32-bit offset, and silently wraps.
  constexpr std::int64_t kFarthestHead = (std::int64_t{1} << 30) - 1;
  if ((heads - 1) * strides.head > kFarthestHead) {
    fail<Declined>(name, " has head stride ", strides.head, "; cuDNN needs a token's heads within ",
                   kFarthestHead, " elements");
  }
  return strides;
}

/// On SM 9.x a declared length far above the real ones costs nothing, so one plan serves them all.
/// Elsewhere cuDNN may launch blocks for all of it.
std::int64_t unmasked_length(const Sequences& side, const DeviceInfo& device) {
  constexpr std::int64_t kShortest = 128;
  const std::int64_t length = is_untried(device) ? std::max(side.max_length, kShortest)
                                                 : std::max(side.tokens, kFixedLength);
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(length));
}

/// A bias is as large as the declared lengths, so with one they follow the mask's, from 128 up.
std::int64_t masked_length(const Sequences& side, std::int64_t covered) {
  constexpr std::int64_t kStep = 16;
  return kStep * bucket((std::min(side.tokens, covered) + kStep - 1) / kStep);
}

Bias bias_for(const Request& request) {
  const auto& [config, batch, tensors, validate] = request;
  const TensorView& mask = batch.mask;
  const bool banded = config.causal || config.has_window;
  const bool fits_dtype = mask.dtype == DType::boolean || mask.dtype == config.dtype;
  const auto indexed = [](const Sequences& side) {
    return side.offsets || side.starts || side.lengths;
  };
  return {
      .dtype = fits_dtype ? config.dtype : DType::float32,
      .per_sequence = mask.strides[0] != 0 || indexed(batch.queries) || indexed(batch.keys),
      .per_head = mask.strides[1] != 0,
      .per_query = mask.strides[2] != 0 || banded,
      .may_absorb = mask.dtype != DType::boolean && mask.dtype != DType::float16,
  };
}

/// A side that no sequence can reach is no bound, and then needs no plan of its own.
std::int64_t band_side(std::int64_t reach, const GraphKey& key) {
  return reach >= std::max(key.max_queries, key.max_keys) ? Window::kUnbounded : reach;
}

void check_strides(std::string_view name, const TensorView& tensor, Strides planned) {
  const auto check = [&](std::string_view axis_name, int axis, std::int64_t stride) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) {
      fail(name, " has ", axis_name, " stride ", tensor.strides[axis],
           ", but backend 'cudnn' was planned for ", stride, "; plan with arrays of this layout");
    }
  };
  check("token", kTokenAxis, planned.token);
  check("head", kHeadAxis, planned.head);
}

}  // namespace

std::int64_t bucket(std::int64_t size) {
  constexpr std::int64_t kSmallest = 8;
  constexpr std::int64_t kLastDoubling = 64;
  constexpr std::int64_t kStepsPerDoubling = 8;
  const auto above = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(size));
  if (above <= kLastDoubling) return std::max(above, kSmallest);
  const std::int64_t step = above / 2 / kStepsPerDoubling;
  return (size + step - 1) / step * step;
}

GraphKey graph_key(const Request& request, const DeviceInfo& device) {
  const auto& [config, batch, tensors, validate] = request;
  if (batch.size > kMostSlots) {
    fail<Declined>(batch.size, " sequences are not supported; offered: up to ", kMostSlots);
  }
  const auto scale = static_cast<float>(batch.scale);
  if (scale < kSmallestScale || scale > kLargestScale) {
    fail<Declined>("scale is ", batch.scale, "; cuDNN needs a positive scale, from ",
                   kSmallestScale, " to ", kLargestScale);
  }
  GraphKey key{
      .device = device.device.index,
      .compute_capability = device.compute_capability,
      .dtype = config.dtype,
      .heads = config.num_heads,
      .kv_heads = config.num_kv_heads,
      .head_size = config.head_size,
      .slots = bucket(batch.size),
      .q = strides_of("q", tensors.q, config.num_heads, config.head_size),
      .k = strides_of("k", tensors.k, config.num_kv_heads, config.head_size),
      .v = strides_of("v", tensors.v, config.num_kv_heads, config.head_size),
      .out = strides_of("out", tensors.out, config.num_heads, config.head_size),
      .scale = scale,
  };
  if (config.return_lse) key.lse = strides_of("lse", tensors.lse, config.num_heads, 1);
  if (batch.mask) {
    key.max_queries = masked_length(batch.queries, batch.mask.shape[2]);
    key.max_keys = masked_length(batch.keys, batch.mask.shape[3]);
    key.bias = bias_for(request);
  } else {
    key.max_queries = unmasked_length(batch.queries, device);
    key.max_keys = unmasked_length(batch.keys, device);
    // cuDNN aligns a band with the last key only if it is told of enough keys.
    if (config.causal || config.has_window) key.max_keys = std::max(key.max_keys, key.max_queries);
    key.left = band_side(batch.window.left, key);
    key.right = config.causal ? 0 : band_side(batch.window.right, key);
  }
  return key;
}

void check_strides(const Tensors& tensors, const GraphKey& key) {
  check_strides("q", tensors.q, key.q);
  check_strides("k", tensors.k, key.k);
  check_strides("v", tensors.v, key.v);
  check_strides("out", tensors.out, key.out);
  if (key.lse) check_strides("lse", tensors.lse, *key.lse);
}

}  // namespace regard::cudnn
