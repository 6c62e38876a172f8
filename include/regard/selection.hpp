// Choosing a backend, and saying why.
#pragma once

#include <functional>
#include <memory>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

#include "regard/capabilities.hpp"
#include "regard/config.hpp"
#include "regard/errors.hpp"
#include "regard/platform.hpp"
#include "regard/request.hpp"

namespace regard {

class Backend;
class Plan;

struct Rejection {
  std::string backend;
  std::vector<Reason> reasons;
};

struct Selection {
  Config config{};
  std::string platform{};
  std::string backend{};    // Empty only inside `Unsupported`.
  std::string forced_by{};  // "backend", or the environment variable; empty if not forced.
  std::vector<Rejection> rejected{};
  std::vector<std::string> alternatives{};  // These fit too, but come later in the order.
};

/// The report.
std::string to_string(const Selection& selection);

/// No backend fits, or the forced one does not. `what()` is the report.
class Unsupported : public InvalidArgument {
 public:
  explicit Unsupported(const Selection& selection);

  const Selection& selection() const { return *selection_; }

 private:
  std::shared_ptr<const Selection> selection_;  // Shared, so that copying cannot throw.
};

struct SelectOptions {
  /// Force this backend. If empty, `REGARD_BACKEND` does, or `REGARD_VISION_BACKEND` for vision.
  std::string backend{};
  std::vector<std::string> without{};  // Backends and libraries to treat as not installed.
};

/// The known backends. Safe to use from many threads; backends are never removed.
class Registry {
 public:
  /// The registry behind `select`, `plan` and `attention`, which starts with the built-in backends.
  static Registry& global();

  /// A backend that a platform's order does not name is tried before those that it does.
  void add(std::shared_ptr<const Backend> backend);

  std::vector<const Backend*> backends() const;

  /// An unknown name throws `InvalidArgument`, which lists the known ones.
  const Backend& find(std::string_view name, std::string_view argument = "backend") const;

  Selection select(const Config& config, const Platform& platform,
                   const SelectOptions& options = {}) const;

  /// Selects as `select` does, but also passes over a backend whose plan cannot be built.
  std::unique_ptr<Plan> plan(const Request& request, const Platform& platform,
                             const SelectOptions& options = {}) const;

 private:
  std::vector<const Backend*> order(const Config& config, const Platform& platform) const;
  Selection walk(const Config& config, const Platform& platform, const SelectOptions& options,
                 const std::function<void(const Backend&)>& adopt) const;

  mutable std::shared_mutex mutex_;
  std::vector<std::shared_ptr<const Backend>> backends_;
};

Selection select(const Config& config, const Platform& platform, const SelectOptions& options = {});

}  // namespace regard
