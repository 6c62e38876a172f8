#include "select/advice.hpp"

#include <vector>

#include "core/text.hpp"
#include "regard/notices.hpp"

namespace regard::selecting {
namespace {

/// Small enough to waste little of a cache, and large enough for whole tiles of keys.
constexpr int kUsualBlockSize = 16;

bool lacks_only(const Candidate& candidate, std::string_view code) {
  return candidate.reasons.size() == 1 && candidate.reasons.front().code == code;
}

void advise_on_library(const Candidate& missing, Selection& selection) {
  const Backend& backend = *missing.backend;
  if (backend.package().empty() || selection.backend.empty()) return;
  selection.notes.push_back(concat("for more speed on ", selection.platform, ", install ",
                                   backend.package(), ": ", backend.name(), " is preferred to ",
                                   selection.backend, " there, but ", missing.reasons[0].message));
  notify_once(concat("install ", backend.name()), selection.notes.back());
}

void advise_on_block_size(const Candidate& picky, int asked, Selection& selection) {
  const Sizes& sizes = picky.capabilities.block_sizes;
  std::vector<int> nearest;
  for (const auto size : {sizes.last_up_to(asked), sizes.first_from(asked)}) {
    if (size) nearest.push_back(*size);
  }
  if (nearest.empty()) return;
  selection.notes.push_back(concat("block_size ", asked, " alone rules out ", picky.backend->name(),
                                   ", which takes ", to_string(sizes),
                                   "; the nearest that would fit: ", join(nearest)));
}

}  // namespace

void advise_on(std::span<const Candidate> passed_over, Selection& selection) {
  const std::optional<int> block_size = selection.config.block_size;
  for (const Candidate& candidate : passed_over) {
    if (lacks_only(candidate, "unavailable")) advise_on_library(candidate, selection);
    if (block_size && lacks_only(candidate, "block_size")) {
      advise_on_block_size(candidate, *block_size, selection);
    }
  }
}

void recommend_block_size(Backends known, const Question& question, Selection& selection) {
  const Config& config = question.config;
  if (config.block_size || config.vision || !has_cache(config.attn_type)) return;
  Question paged = question;
  paged.config.block_size = kUsualBlockSize;
  for (const Candidate& candidate : candidates(known, paged).in_order) {
    if (!candidate.reasons.empty() && !lacks_only(candidate, "block_size")) continue;
    const Sizes& sizes = candidate.capabilities.block_sizes;
    const std::optional<int> larger = sizes.first_from(kUsualBlockSize);
    const std::optional<int> size = larger ? larger : sizes.last_up_to(kUsualBlockSize);
    if (!size) continue;
    selection.block_size = size;
    selection.notes.push_back(concat("for a paged cache, block_size ", *size, " is recommended; ",
                                     candidate.backend->name(), " would serve it"));
    return;
  }
}

}  // namespace regard::selecting
