#include "select/walk.hpp"

#include <algorithm>
#include <utility>

#include "select/advice.hpp"
#include "select/candidates.hpp"

namespace regard::selecting {
namespace {

/// What only trying can show of a backend that fits. Its library is loaded here.
std::vector<Reason> last_objections(const Backend& backend, const DeviceInfo& device,
                                    std::span<const Rejection> declined) {
  const auto refusal = std::ranges::find(declined, backend.name(), &Rejection::backend);
  if (refusal != declined.end()) return refusal->reasons;
  try {
    if (!device.described) backend.load(device);
    return {};
  } catch (const Declined& failure) {
    return {{"unavailable", failure.what()}};
  }
}

}  // namespace

Answer walk(Backends known, const Question& question, std::span<const Rejection> declined) {
  validate(question.config);
  auto [in_order, profile, notes] = candidates(known, question);
  Selection selection{.config = question.config,
                      .platform = question.platform->name(),
                      .forced_by = std::string(question.forced_by),
                      .profile = std::move(profile),
                      .notes = std::move(notes)};
  const Backend* chosen = nullptr;
  std::size_t passed_over = 0;
  for (Candidate& candidate : in_order) {
    std::string name(candidate.backend->name());
    if (chosen == nullptr && candidate.reasons.empty()) {
      candidate.reasons = last_objections(*candidate.backend, question.platform->info(), declined);
    }
    if (!candidate.reasons.empty()) {
      selection.rejected.push_back({std::move(name), candidate.reasons});
      passed_over += chosen == nullptr ? 1 : 0;
    } else if (chosen == nullptr) {
      chosen = candidate.backend;
      selection.backend = std::move(name);
    } else {
      selection.alternatives.push_back(std::move(name));
    }
  }
  advise_on(std::span(in_order).first(passed_over), selection);
  recommend_block_size(known, question, selection);
  return {std::make_shared<const Selection>(std::move(selection)), chosen};
}

}  // namespace regard::selecting
