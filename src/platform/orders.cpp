// The default order of backends on each built-in platform.
#include <algorithm>
#include <array>
#include <string_view>

#include "platform/platforms.hpp"

namespace regard {
namespace {

using Order = std::array<std::string_view, 7>;

struct GpuOrders {
  int generation;  // 9 is SM 9.x.
  Order decoders;  // And cross attention.
  Order encoders;  // And vision.
};

constexpr int kAnyGeneration = 0;

// `cuda` serves every request, so a backend after it runs only if it is forced or a profile
// prefers it. cuDNN leads where it has kernels for the newer tensor cores, but not for decoders:
// their shapes change at every step, and it builds a plan for each kind.
constexpr auto kGpuOrders = std::to_array<GpuOrders>({
    {9,
     {"hopper", "cuda", "flashinfer", "flash_attn", "cudnn", "flex_attention", "torch_sdpa"},
     {"hopper", "cudnn", "cuda", "flash_attn", "flashinfer", "flex_attention", "torch_sdpa"}},
    {10,
     {"cuda", "flash_attn", "flashinfer", "cudnn", "flex_attention", "torch_sdpa", "hopper"},
     {"cudnn", "cuda", "flash_attn", "flashinfer", "flex_attention", "torch_sdpa", "hopper"}},
    {kAnyGeneration,
     {"cuda", "flash_attn", "flashinfer", "cudnn", "flex_attention", "torch_sdpa", "hopper"},
     {"cuda", "flash_attn", "cudnn", "flashinfer", "flex_attention", "torch_sdpa", "hopper"}},
});

/// What the adapter hands to FlashInfer's kernels for the tensor cores of SM 10.x, within its
/// declaration. For all else it has only kernels of `cuda`'s kind.
bool reaches_flashinfers_blackwell_kernels(const Config& config) {
  constexpr std::array kBlockSizes{16, 32, 64};
  constexpr int kLargestGroup = 16;
  return std::ranges::count(kBlockSizes, config.block_size) != 0 &&
         config.num_heads <= std::int64_t{kLargestGroup} * config.num_kv_heads &&
         (config.causal || !config.has_window) && !config.has_padding && !config.return_lse;
}

}  // namespace

std::vector<std::string> cpu_order() {
  return {"cpu", "torch_sdpa", "flex_attention", "reference"};
}

std::vector<std::string> gpu_order(int compute_capability, const Config& config) {
  const GpuOrders* row = kGpuOrders.data();
  while (row->generation != compute_capability / 10 && row->generation != kAnyGeneration) ++row;
  const bool encodes = config.vision || !has_cache(config.attn_type);
  Order order = encodes ? row->encoders : row->decoders;
  if (row->generation == 10 && !encodes && reaches_flashinfers_blackwell_kernels(config)) {
    const auto first = std::ranges::find(order, "flashinfer");
    std::rotate(order.begin(), first, first + 1);
  }
  return {order.begin(), order.end()};
}

}  // namespace regard
