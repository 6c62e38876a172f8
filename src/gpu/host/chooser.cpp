#include "gpu/host/chooser.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/magnitudes.hpp"
#include "core/text.hpp"
#include "gpu/host/bounds.hpp"

namespace regard::gpu {
namespace {

thread_local std::string forced;
thread_local std::optional<Cutting> forced_cutting;

/// Whether each of its tiles lies in one block of a `block_mask` that differs from row to row, so
/// that it computes nothing hidden.
bool within_blocks(const Variant& variant, const Request& request) {
  const Batch& batch = request.batch;
  const auto [rows, keys] = batch.block_mask_size;
  const Tile& tile = variant.tile;
  if (!batch.block_mask || batch.block_mask.shape[2] == 1 || batch.block_mask.strides[2] == 0)
    return false;
  return rows * rows_per_token(request.config, tile) % (tile.rows << (variant.paired ? 1 : 0)) ==
             0 &&
         keys % tile.keys == 0;
}

bool suits_blocks_better(const Variant& other, const Variant& own, const Request& request) {
  return !request.config.batch_invariant && other.tile.head_size <= own.tile.head_size &&
         within_blocks(other, request) && !within_blocks(own, request);
}

/// The estimate sees neither shared prefixes, nor what a prepared schedule saves.
bool suits_decoding_better(const Tile& other, const Tile& own) {
  return other.scheduled && !own.scheduled && other.head_size <= own.head_size;
}

bool is_narrower(const Tile& other, const Tile& own) {
  const bool alike = other.rows == own.rows && other.packed == own.packed;
  return other.head_size * (alike ? 1 : 2) < own.head_size;
}

/// For sequences of at most `rows`. A tall tile is level with a thin one on long keys, but takes
/// twice as long on short ones.
bool suits_rows_better(const Tile& other, const Tile& own, double rows) {
  return own.packed && other.packed && other.head_size <= own.head_size && own.rows > kThinRows &&
         other.rows <= kThinRows && rows <= kThinRows / 4.0;
}

/// With one block to an SM, nothing hides the start of a second item, and a split makes two.
bool hides_starts_better(const Variant& other, const Variant& own, const Request& request,
                         const Guess& guess, int multiprocessors) {
  if (other.kernel != own.kernel || other.tile.blocks_per_sm <= own.tile.blocks_per_sm)
    return false;
  double tiles = 0;
  for (const Lengths& some : guess)
    tiles += some.count *
             std::ceil(some.queries * rows_per_token(request.config, own.tile) / own.tile.rows);
  return 2 * tiles * head_parts(request.config, own.tile) > multiprocessors;
}

class MenuBackend final : public Backend {
 public:
  explicit MenuBackend(const Menu& menu) : menu_(menu) {}

  std::string_view name() const override { return menu_.name; }
  Capabilities capabilities() const override { return menu_.capabilities; }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& device) const override {
    if (menu_.make_plan == nullptr) throw Declined("this build of Regard leaves out its kernels");
    return menu_.make_plan(request, device, choose(menu_, request, device));
  }

 private:
  const Menu& menu_;
};

}  // namespace

void Menu::add(std::string_view kind, std::string_view suffix, std::size_t kernel, const Tile& tile,
               bool paired) {
  constexpr TileCosts kUnknown{1e18, 1, 0, 1, 1, 0, 0, 0, 0, 1, 1};
  const std::string name =
      concat(kind, '-', tile.head_size, '-', tile.rows, 'x', tile.keys, suffix);
  const auto found = std::ranges::find(fitted, name, &NamedCosts::first);
  variants.push_back(
      {name, kernel, tile, paired, found == fitted.end() ? kUnknown : found->second});
  capabilities.features =
      EnumSet<Feature>::from_bits(tile.support.with(capabilities.features).features);
}

std::vector<Candidate> list_candidates(const Menu& menu, const Request& request,
                                       const DeviceInfo& device) {
  const Config& config = request.config;
  const Support needed = Support::needed_by(config);
  std::vector<Candidate> candidates;
  candidates.reserve(2 * menu.variants.size());
  for (const Variant& variant : menu.variants) {
    const Tile& tile = variant.tile;
    if (!tile.support.covers(needed) || tile.head_size < config.head_size ||
        (tile.value_size < config.value_size && !tile.slices_values) ||
        config.num_kv_heads % tile.kv_heads != 0) {
      continue;
    }
    const Fit fit = menu.fit(variant, request, device);
    if (fit == Fit::no) continue;
    const bool slow_loads = fit == Fit::with_slow_loads;
    const bool can_split = most_splits(request, tile) > 1;
    if (!can_split || !config.batch_invariant) candidates.push_back({&variant, slow_loads, false});
    if (can_split) candidates.push_back({&variant, slow_loads, true});
  }
  return candidates;
}

bool contends(const Candidate& candidate, std::span<const Candidate> all, const Request& request,
              const Guess& guess, int multiprocessors) {
  const Tile& tile = candidate.variant->tile;
  const double queries = std::ranges::max(guess, {}, &Lengths::queries).queries;
  const double rows = queries * rows_per_token(request.config, tile);
  if (candidate.variant->paired && rows <= tile.rows) return false;
  const bool may_be_long = std::ranges::any_of(guess, [](const Lengths& some) {
    return some.count > 0 && some.decoding() && some.keys > kShortContext;
  });
  const bool decodes = request.config.block_size && std::ranges::all_of(guess, &Lengths::decoding);
  return std::ranges::none_of(all, [&](const Candidate& other) {
    const bool safer =
        may_be_long && other.variant == candidate.variant && other.split && !candidate.split;
    return safer || (decodes && suits_decoding_better(other.variant->tile, tile)) ||
           is_narrower(other.variant->tile, tile) ||
           suits_rows_better(other.variant->tile, tile, rows) ||
           hides_starts_better(*other.variant, *candidate.variant, request, guess,
                               multiprocessors) ||
           suits_blocks_better(*other.variant, *candidate.variant, request);
  });
}

Candidate choose(const Menu& menu, const Request& request, const DeviceInfo& device) {
  if (const auto why = beyond_float32(request)) throw Declined(*why);
  const std::vector<Candidate> candidates = list_candidates(menu, request, device);
  if (candidates.empty()) throw Declined("none of its tiles applies all of these options");
  if (!forced.empty()) {
    const auto named = std::ranges::find(candidates, forced, &Candidate::name);
    if (named == candidates.end()) fail<Declined>("the forced tile, ", forced, ", does not fit");
    return {named->variant, named->slow_loads, named->split, forced_cutting};
  }

  const std::vector<Guess> guesses = guess_lengths(request);
  std::vector<double> costs(candidates.size());
  std::ranges::transform(candidates, costs.begin(), [&](Candidate candidate) {
    if (!contends(candidate, candidates, request, guesses[0], device.cores))
      return std::numeric_limits<double>::infinity();
    // Whether an invariant plan can split follows its batch, so that may not decide its tile.
    candidate.split &= !request.config.batch_invariant;
    return estimate(request, guesses, candidate, menu.costs, device.cores);
  });
  const auto cheapest = std::ranges::min_element(costs);
  const Candidate best = candidates[cheapest - costs.begin()];
  // A pair has to wait for two SMs at once, so it must beat its own tile by the estimate's doubt.
  for (std::size_t n = 0; best.variant->paired && n < candidates.size(); ++n) {
    const Variant& variant = *candidates[n].variant;
    if (!variant.paired && variant.kernel == best.variant->kernel &&
        candidates[n].split == best.split && costs[n] < 1.02 * *cheapest) {
      return candidates[n];
    }
  }
  return best;
}

std::shared_ptr<const Backend> make_backend(const Menu& menu) {
  return std::make_shared<MenuBackend>(menu);
}

void force_candidate(std::string name, std::optional<Cutting> cutting) {
  forced = std::move(name);
  forced_cutting = cutting;
}

}  // namespace regard::gpu
