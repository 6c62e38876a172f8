// Checking a library on a device where nobody has seen it work.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "regard/backend.hpp"
#include "select/small_case.hpp"

namespace regard::selecting {

using Planner = std::function<std::unique_ptr<Plan>(const Backend&, const Request&)>;

class Trials {
 public:
  /// Throws `Declined` unless `backend` agrees with `judge` on a small case of the request's kind.
  /// Each kind is run once. A wrong result or a failure stands from then on, and gives a notice.
  void require_pass(const Backend& backend, const Backend& judge, const Request& request,
                    const Platform& platform, const Planner& planner);

  /// For a backend that is removed.
  void forget(const Backend& backend);

 private:
  struct Trial {
    const Backend* backend;
    const Platform* platform;
    Kind kind;

    bool operator==(const Trial&) const = default;
  };

  struct Verdict {
    Trial trial;
    std::string fault;  // Empty if it passed.
  };

  std::optional<std::string> fault_in(const Trial& trial);

  std::mutex mutex_;  // Never held while a backend runs, which may wait for Python's lock.
  std::vector<Verdict> verdicts_;
};

}  // namespace regard::selecting
