#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "core/text.hpp"
#include "regard/backend.hpp"
#include "regard/selection.hpp"
#include "select/trials.hpp"
#include "select/walk.hpp"

namespace regard {
namespace {

using selecting::Answer;
using selecting::Question;

/// A config holds no lengths, so a process asks few distinct questions.
constexpr std::size_t kMostAnswers = 1024;

struct QuestionHash {
  std::size_t operator()(const Question& question) const {
    return std::hash<Config>{}(question.config) ^ std::hash<const void*>{}(question.platform);
  }
};

Question ask(const Config& config, const Platform& platform, const SelectOptions& options) {
  Question question{.config = config, .platform = &platform, .without = options.without};
  const char* variable = config.vision ? "REGARD_VISION_BACKEND" : "REGARD_BACKEND";
  if (!options.backend.empty()) {
    question.forced = options.backend;
    question.forced_by = "backend";
  } else if (const char* value = std::getenv(variable); value != nullptr && *value != '\0') {
    question.forced = value;
    question.forced_by = variable;
  } else {
    question.profile = options.profile ? options.profile : profile_in_force();
  }
  return question;
}

}  // namespace

/// Only `Backend::name` is called under the lock: anything else may wait for Python's own.
struct Registry::State {
  std::shared_mutex mutex;
  std::vector<std::shared_ptr<const Backend>> owned;
  std::vector<const Backend*> known;
  std::uint64_t edition = 0;  // Of `known`.
  std::unordered_map<Question, Answer, QuestionHash> answers;
  selecting::Trials trials;

  void replace_known(std::vector<const Backend*> backends) {
    known = std::move(backends);
    ++edition;
    answers.clear();
  }

  Answer answer(const Question& question) {
    std::shared_lock reading(mutex);
    if (const auto found = answers.find(question); found != answers.end()) return found->second;
    const std::vector<const Backend*> backends = known;
    const std::uint64_t asked_of = edition;
    reading.unlock();

    Answer fresh = selecting::walk(backends, question);
    const std::unique_lock writing(mutex);
    if (answers.size() == kMostAnswers) answers.clear();
    if (asked_of == edition) answers.emplace(question, fresh);
    return fresh;
  }
};

Registry::Registry() : state_(std::make_unique<State>()) {}
Registry::~Registry() = default;

void Registry::add(const std::vector<std::shared_ptr<const Backend>>& backends) {
  const std::unique_lock lock(state_->mutex);
  std::vector<const Backend*> known = state_->known;
  for (const auto& backend : backends) {
    if (backend == nullptr) fail("backend is null");
    selecting::check_new_name(known, backend->name());
    known.push_back(backend.get());
  }
  state_->owned.insert(state_->owned.end(), backends.begin(), backends.end());
  state_->replace_known(std::move(known));
}

void Registry::add(std::shared_ptr<const Backend> backend) { add(std::vector{std::move(backend)}); }

void Registry::remove(const Backend& backend) {
  const std::unique_lock lock(state_->mutex);
  std::vector<const Backend*> known = state_->known;
  if (std::erase(known, &backend) == 0) fail("backend '", backend.name(), "' is not registered");
  state_->trials.forget(backend);
  state_->replace_known(std::move(known));
}

std::vector<const Backend*> Registry::backends() const {
  const std::shared_lock lock(state_->mutex);
  return state_->known;
}

const Backend& Registry::find(std::string_view name, std::string_view argument, bool vision) const {
  const std::shared_lock lock(state_->mutex);
  return *selecting::interpret(state_->known, name, vision, argument).backend;
}

std::shared_ptr<const Selection> Registry::select(const Config& config, const Platform& platform,
                                                  const SelectOptions& options) const {
  Answer answer = state_->answer(ask(config, platform, options));
  if (answer.backend == nullptr) throw Unsupported(*answer.selection);
  return std::move(answer.selection);
}

std::unique_ptr<Plan> Registry::plan(const Request& request, const Platform& platform,
                                     const SelectOptions& options) const {
  const DeviceInfo& device = platform.info();
  if (device.described || device.device != request.tensors.q.device) {
    fail("platform is ", platform.name(), ", but q is on ", request.tensors.q.device);
  }
  const Question question = ask(request.config, platform, options);
  std::vector<Rejection> declined;
  Answer answer = state_->answer(question);
  const auto make = [&](const Backend& backend, const Request& asked) {
    std::unique_ptr<Plan> plan = backend.plan(asked, device);
    if (plan == nullptr) throw Declined("it returned no plan");
    plan->takes_unaligned_ =
        backend.capabilities_on(device.device.type).features.contains(Feature::unaligned);
    plan->selection_ = answer.selection;
    return plan;
  };
  while (answer.backend != nullptr) {
    try {
      const Backend& backend = *answer.backend;
      if (question.forced.empty()) backend.vet(request, device);
      std::unique_ptr<Plan> plan = make(backend, request);
      if (backend.needs_trial(device)) {
        // The backend that serves everything on a device has the device's name.
        const Backend& judge = find(name_of(device.device.type));
        state_->trials.require_pass(backend, judge, request, platform, make);
      }
      return plan;
    } catch (const Declined& refusal) {
      declined.push_back({answer.selection->backend, {{"plan_failed", refusal.what()}}});
    }
    answer = selecting::walk(backends(), question, declined);
  }
  throw Unsupported(*answer.selection);
}

}  // namespace regard
