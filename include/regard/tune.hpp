// Finding the fastest backend for a model's layers by running them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "regard/measure.hpp"
#include "regard/profile.hpp"

namespace regard {

/// One batch that a layer of its kind meets, on every backend that fits.
struct Trial {
  std::string name{};  // "decode"
  Comparison comparison{};
};

struct Tuning {
  TunedLayer result{};
  std::vector<Trial> trials{};
};

/// Gathers a profile for one platform, a layer at a time.
class Tuner {
 public:
  /// `max_seconds` is as in `MeasureOptions`.
  explicit Tuner(const Platform& platform, double max_seconds = 0.5);

  const Platform& platform() const { return *platform_; }
  const Profile& profile() const { return profile_; }

  /// How often `tune` will call `on_step`.
  int steps(const Config& config, Window window = {}) const;

  /// Ranks the backends by the geometric mean of their speeds, and puts that in the profile.
  /// `on_step` hears what is timed next. Throws `Unsupported` if no backend fits.
  Tuning tune(const Config& config, Window window = {},
              const std::function<void(const std::string&)>& on_step = {});

 private:
  const Platform* platform_;
  MeasureOptions options_;
  Profile profile_;
};

}  // namespace regard
