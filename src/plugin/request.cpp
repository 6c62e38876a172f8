#include "plugin/request.hpp"

#include <algorithm>

namespace regard::plugins {
namespace {

// Enumerators cross the ABI by value. tests/cpp/plugin_abi_test.cpp pins each one.
static_assert(static_cast<int>(DType::boolean) == REGARD_BOOL);
static_assert(static_cast<int>(AttnType::encoder_decoder) == REGARD_ENCODER_DECODER);
static_assert(static_cast<int>(Feature::sequence_alibi) == REGARD_FEATURE_SEQUENCE_ALIBI);
static_assert(static_cast<int>(Layout::paged) == REGARD_PAGED);

}  // namespace

RegardDevice to_c(const DeviceInfo& device) {
  return {sizeof(RegardDevice), device.device.index, device.compute_capability, device.cores,
          device.product.c_str()};
}

template <std::size_t kMost>
const RegardTensor* CViews<kMost>::add(const TensorView& view) {
  if (!view) return nullptr;
  RegardTensor& tensor = views_.at(used_++);
  tensor = {sizeof(tensor), view.data, static_cast<std::int32_t>(view.dtype), view.rank, {}, {}};
  std::ranges::copy(view.shape, tensor.shape);
  std::ranges::copy(view.strides, tensor.strides);
  return &tensor;
}

CTensors::CTensors(const Tensors& tensors)
    : tensors_{sizeof(tensors_),      views_.add(tensors.q),   views_.add(tensors.k),
               views_.add(tensors.v), views_.add(tensors.out), views_.add(tensors.lse)} {}

RegardSequences CRequest::side(const Sequences& sequences) {
  const auto& [layout, tokens, max_length, offsets, starts, lengths] = sequences;
  return {.size = sizeof(RegardSequences),
          .layout = static_cast<std::int32_t>(layout),
          .tokens = tokens,
          .max_length = max_length,
          .offsets = views_.add(offsets),
          .starts = views_.add(starts),
          .lengths = views_.add(lengths)};
}

CRequest::CRequest(const Request& request, const DeviceInfo& device)
    : tensors_(request.tensors), device_(to_c(device)) {
  const Config& config = request.config;
  // This stops compiling when `Batch` gains a field, which the ABI's request must then carry too.
  const auto& [size, queries, keys, block_table, scale, window, softcap, alibi_slopes, sinks, mask,
               prefix_ranges, indices, k_scale, v_scale, block_mask, block_mask_size] =
      request.batch;
  queries_ = side(queries);
  keys_ = side(keys);
  request_ = {.size = sizeof(request_),
              .device = &device_,
              .tensors = tensors_.get(),
              .features = required_features(config).bits(),
              .attn_type = static_cast<std::int32_t>(config.attn_type),
              .causal = config.causal ? 1 : 0,
              .vision = config.vision ? 1 : 0,
              .batch_size = size,
              .queries = &queries_,
              .keys = &keys_,
              .block_table = views_.add(block_table),
              .scale = scale,
              .window_left = window.left,
              .window_right = window.right,
              .softcap = softcap,
              .alibi_slopes = views_.add(alibi_slopes),
              .sinks = views_.add(sinks),
              .mask = views_.add(mask),
              .prefix_ranges = views_.add(prefix_ranges),
              .indices = views_.add(indices),
              .k_scale = k_scale.value,
              .v_scale = v_scale.value,
              .k_scales = views_.add(k_scale.per_head),
              .v_scales = views_.add(v_scale.per_head),
              .block_mask = views_.add(block_mask),
              .block_mask_rows = block_mask_size.rows,
              .block_mask_keys = block_mask_size.keys};
}

}  // namespace regard::plugins
