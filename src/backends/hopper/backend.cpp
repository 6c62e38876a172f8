// wgmma and TMA kernels for SM 9.0.
#include "backends/hopper/backend.hpp"

#include <numeric>
#include <utility>

#include "backends/hopper/costs.hpp"
#include "backends/hopper/tiles.hpp"
#include "core/text.hpp"

namespace regard::hopper {
namespace {

gpu::Fit fit(const gpu::Variant& variant, const Request& request, const DeviceInfo& /*device*/) {
  const Config& config = request.config;
  const TileShape& shape = kShapes.at(variant.kernel);
  if (shape.halved() && shape.latent() != config.use_mla) return gpu::Fit::no;
  if (shape.masks && !config.has_mask && !config.has_block_mask) return gpu::Fit::no;
  if (shape.direct()) {
    const bool whole_chunks = config.head_size % 16 == 0 && config.value_size % 16 == 0;
    const bool e4m3 = config.kv_cache_dtype == DType::float8_e4m3 && whole_chunks;
    return shape.cache_bytes != 1 || e4m3 ? gpu::Fit::yes : gpu::Fit::no;
  }
  if (variant.paired && config.batch_invariant) return gpu::Fit::no;
  if (!is_fp8(config.kv_cache_dtype) && box_keys(config, shape) != 0) return gpu::Fit::yes;
  // Only the copy engine loads for two blocks, or for two KV heads.
  return variant.paired || shape.kv_heads > 1 ? gpu::Fit::no : gpu::Fit::with_slow_loads;
}

gpu::Menu make_menu() {
  const Capabilities capabilities{
      .device = DeviceType::cuda,
      .compute_capabilities = Sizes::exactly(90),
      .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                     AttnType::encoder_decoder},
      .dtypes = {DType::float16, DType::bfloat16},
      .kv_cache_dtypes = {DType::float8_e4m3, DType::float8_e5m2},
      .head_sizes = Sizes::multiples_of(8).up_to(kLargestHead),
      .block_sizes = Sizes::any(),
      .latent_head_sizes = Sizes::multiples_of(8).up_to(kLatentShape.head_size),
      .latent_value_sizes = Sizes::multiples_of(8).up_to(kLatentShape.value_size),
  };
  gpu::Menu all{"hopper", capabilities, kBackendCosts, kTileCosts, fit};
#ifdef REGARD_WITH_HOPPER
  all.make_plan = make_plan;
#endif
  for (std::size_t index = 0; index < kShapes.size(); ++index) {
    const TileShape& shape = kShapes.at(index);
    constexpr std::array kKinds{"plain", "packed", "direct", "wide", "latent", "direct", "direct"};
    const std::string kind = concat(shape.masks              ? "masked-"
                                    : shape.cache_bytes == 1 ? "fp8-"
                                                             : "",
                                    kKinds.at(static_cast<std::size_t>(shape.kind)));
    gpu::Tile tile = shape.tile();
    all.add(kind, "", index, tile);
    if (tile.can_pair) all.add(kind, "-paired", index, tile, true);
    // One decoding block draws all that the memory gives its SM, and fewer need fewer splits.
    if (shape.thin() && std::exchange(tile.blocks_per_sm, 1) > 1)
      all.add(kind, "-alone", index, tile);
  }
  return all;
}

}  // namespace

const gpu::Menu& menu() {
  static const auto* const all = new gpu::Menu(make_menu());  // Plans may outlive statics.
  return *all;
}

/// If paged, a power of two that divides both a block and a tile.
int box_keys(const Config& config, const TileShape& shape) {
  constexpr int kSmallest = 16;
  if (config.use_sparse || shape.direct()) return 0;
  if (!config.block_size) return shape.keys;
  // A window's tiles begin on a box, so a large box wastes keys.
  const int largest = config.has_window ? 16 : 128;
  const int keys = std::gcd(std::gcd(*config.block_size, shape.keys), largest);
  return keys < kSmallest ? 0 : keys;
}

}  // namespace regard::hopper
