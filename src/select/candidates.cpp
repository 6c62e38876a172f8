#include "select/candidates.hpp"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "core/text.hpp"
#include "regard/notices.hpp"
#include "regard/version.hpp"

namespace regard::selecting {
namespace {

std::ptrdiff_t place_in(const std::vector<std::string>& names, const Backend& backend) {
  const auto is_it = [&](const std::string& name) { return same_name(name, backend.name()); };
  return std::ranges::find_if(names, is_it) - names.begin();
}

bool lists(const std::vector<std::string>& names, const Backend& backend) {
  return place_in(names, backend) != std::ssize(names);
}

std::vector<const Backend*> default_order(Backends known, const Question& question) {
  const DeviceType device = question.platform->info().device.type;
  const std::vector<std::string> names = question.platform->candidates(question.config);
  std::vector<const Backend*> order;
  std::ranges::copy_if(known, std::back_inserter(order), [&](const Backend* backend) {
    return backend->capabilities_on(device).device == device;
  });
  std::ranges::stable_sort(order, {}, [&](const Backend* backend) {
    return lists(names, *backend) ? place_in(names, *backend) : -1;
  });
  return order;
}

std::optional<std::string> why_set_aside(const Profile& profile, Backends known,
                                         const DeviceInfo& device) {
  if (!profile.fault.empty()) return profile.fault;
  if (profile.device != device.product) {
    return concat("it was made on ", printable(profile.device), ", and this is ", device.product);
  }
  for (const auto& [name, then] : profile.versions) {
    const Backend* backend = named(known, name);
    if (backend == nullptr)
      return concat("it was made with ", printable(name), ", which is not loaded");
    if (const std::string now = backend->version(); now != then) {
      return concat("it was made with ", printable(name), ' ', printable(then), ", and this is ",
                    now.empty() ? "missing" : now);
    }
  }
  return std::nullopt;
}

/// Null, with a note, if the profile has nothing to say here.
const TunedLayer* consult(const Profile& profile, Backends known, const Question& question,
                          std::vector<std::string>& notes) {
  if (profile.fault.empty() && profile.layers.empty()) return nullptr;
  if (const auto why = why_set_aside(profile, known, question.platform->info())) {
    notes.push_back(concat("the profile ", profile.path, " is set aside: ", *why));
    notify_once(notes.back(), notes.back());
    return nullptr;
  }
  if (profile.release != version()) {
    notes.push_back(concat("the profile ", profile.path, " was made by Regard ",
                           printable(profile.release), ", and this is ", version(),
                           "; it is followed, but tuning again may help"));
    notify_once(notes.back(), notes.back());
  }
  const auto tuned =
      std::ranges::find(profile.layers, layer_of(question.config), &TunedLayer::layer);
  if (tuned != profile.layers.end()) return &*tuned;
  notes.push_back(concat("the profile ", profile.path, " has no layer like this one"));
  return nullptr;
}

Candidate judge(const Backend& backend, const Question& question, const TunedLayer* tuned) {
  const DeviceInfo& device = question.platform->info();
  const Capabilities capabilities = backend.capabilities_on(device.device.type);
  std::vector<Reason> reasons = check(capabilities, question.config, device);
  if (lists(question.without, backend)) {
    reasons.push_back({"unavailable", concat(backend.name(), " is named in `without`")});
  } else if (!device.described && capabilities.device == device.device.type) {
    if (auto why = backend.unavailable(device)) reasons.push_back({"unavailable", std::move(*why)});
  }
  if (tuned != nullptr && lists(tuned->failed, backend)) {
    reasons.push_back({"profile", "its result was wrong when the profile was made"});
  }
  return {&backend, capabilities, std::move(reasons)};
}

}  // namespace

Candidates candidates(Backends known, const Question& question) {
  for (const std::string& name : question.without) {
    check_library_name(known, name, "an entry of without");
  }
  Candidates found;
  if (!question.forced.empty()) {
    auto [backend, note] =
        interpret(known, question.forced, question.config.vision, question.forced_by);
    if (!note.empty()) found.notes.push_back(std::move(note));
    found.in_order.push_back(judge(*backend, question, nullptr));
    return found;
  }

  std::vector<const Backend*> order = default_order(known, question);
  const TunedLayer* tuned =
      question.profile ? consult(*question.profile, known, question, found.notes) : nullptr;
  if (tuned != nullptr) {
    found.profile = question.profile->path;
    std::ranges::stable_sort(
        order, {}, [&](const Backend* backend) { return place_in(tuned->ranking, *backend); });
  }
  for (const Backend* backend : order) found.in_order.push_back(judge(*backend, question, tuned));
  return found;
}

}  // namespace regard::selecting
