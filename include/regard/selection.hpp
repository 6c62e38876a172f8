// Choosing a backend, and saying why.
#pragma once

#include <memory>
#include <optional>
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
struct Profile;

struct Rejection {
  std::string backend;
  std::vector<Reason> reasons;
};

struct Selection {
  Config config{};
  std::string platform{};
  std::string backend{};    // Empty only inside `Unsupported`.
  std::string forced_by{};  // "backend", or the environment variable; empty if not forced.
  std::string profile{};    // The path of the profile that gave the order, if one did.
  std::vector<Rejection> rejected{};
  std::vector<std::string> alternatives{};  // These fit too, but come later in the order.
  std::optional<int> block_size{};   // Recommended, if the config has a cache but gives no size.
  std::vector<std::string> notes{};  // What a name was taken to mean, and what would be faster.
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
  std::vector<std::string> without{};        // Backends and libraries to treat as not installed.
  std::shared_ptr<const Profile> profile{};  // Null: the one in force. Empty: the default order.
};

/// The known backends, and the selections made among them. Safe to use from many threads.
class Registry {
 public:
  /// The registry behind `select`, `plan` and `attention`. It starts with the built-in backends
  /// and the plugins that `REGARD_PLUGINS` lists.
  static Registry& global();

  Registry();
  ~Registry();
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;

  /// Adds all of them or none. A name is up to 64 letters, digits and underscores. A backend that
  /// a platform's order does not name is tried before those that it does.
  void add(const std::vector<std::shared_ptr<const Backend>>& backends);
  void add(std::shared_ptr<const Backend> backend);

  /// Takes it out of selection. It lives as long as the registry, so its plans stay valid.
  void remove(const Backend& backend);

  std::vector<const Backend*> backends() const;

  /// Takes any letter case, and vLLM's names, one of which means another for `vision`. An unknown
  /// name throws `InvalidArgument`, which lists the known ones and calls it `argument`.
  const Backend& find(std::string_view name, std::string_view argument = "backend",
                      bool vision = false) const;

  /// The answer to a repeated question is looked up, not worked out again.
  std::shared_ptr<const Selection> select(const Config& config, const Platform& platform,
                                          const SelectOptions& options = {}) const;

  /// Selects as `select` does, but also passes over a backend whose plan cannot be built.
  std::unique_ptr<Plan> plan(const Request& request, const Platform& platform,
                             const SelectOptions& options = {}) const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

std::shared_ptr<const Selection> select(const Config& config, const Platform& platform,
                                        const SelectOptions& options = {});

}  // namespace regard
