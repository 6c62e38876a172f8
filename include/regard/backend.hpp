// What a backend implements.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "regard/capabilities.hpp"
#include "regard/new_tokens.hpp"
#include "regard/platform.hpp"
#include "regard/request.hpp"
#include "regard/selection.hpp"

namespace regard {

/// Where one run happens.
struct Execution {
  Stream stream = nullptr;
  /// Scratch memory on q's device, at any alignment. Runs at the same time each need their own.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

/// Made once for a batch and run for every layer, from any thread.
class Plan {
 public:
  virtual ~Plan() = default;

  /// Takes arrays of the planned shapes and dtypes. Never allocates device memory, compiles or,
  /// without `validate`, synchronises. Lengths are read now, so they may change between runs.
  void run(const Tensors& tensors, const Execution& execution = {}) const;

  /// Turns q and the new keys, stores those and the new values in `tensors.k` and `tensors.v`, and
  /// runs.
  void step(const Tensors& tensors, const NewTokens& tokens, const Execution& execution = {}) const;

  /// Makes the schedule for the runs that follow, from the lengths, offsets and block table as the
  /// stream will find them. From then on, call it whenever those change. Like `run`, it does not
  /// wait and can be captured. The first call allocates `schedule_bytes`, which go with the plan.
  void prepare(Stream stream = nullptr);

  /// Gives the first `prepare` memory of the caller's instead: on q's device, at any alignment, and
  /// alive until the last run is over.
  void keep_schedule_in(void* memory, std::size_t bytes);

  /// Has this plan run on the schedule of `leader`, which is prepared, and is prepared again for
  /// both from then on. The two may differ only in the values of `scale`, `softcap`, `sinks`,
  /// `alibi_slopes`, `k_scale` and `v_scale`, as a model's layers do. A backend that cannot share
  /// a schedule leaves this plan as it is, unprepared.
  void follow(const Plan& leader);

  virtual std::size_t schedule_bytes() const { return 0; }
  bool prepared() const;

  /// The scratch memory that serves any `run`.
  virtual std::size_t workspace_bytes() const { return 0; }

  /// What serves the next one, which may be less before the plan is prepared.
  virtual std::size_t least_workspace_bytes() const { return workspace_bytes(); }

  /// How the backend will go about it, in a few words: its tiles, or its instruction set.
  virtual std::string describe() const { return {}; }

  /// Whether `measure` may capture its runs in a CUDA graph that no framework knows of.
  virtual bool capturable() const { return true; }

  const Request& request() const { return request_; }
  const Selection& selection() const { return *selection_; }

 protected:
  explicit Plan(const Request& request);

  /// Receives checked arrays in the four-axis form, `out` not empty, and enough workspace.
  /// Indices on the host have been checked too.
  virtual void launch(const Tensors& tensors, const Execution& execution) const = 0;

  /// What `prepare` asks of the backend, which need do nothing. `memory` has `schedule_bytes`.
  virtual void make_schedule(void* /*memory*/, Stream /*stream*/) const {}

  /// Whether what `leader`, of the same backend and batch, leaves in its memory serves this plan.
  virtual bool reads_schedule_of(const Plan& /*leader*/) const { return false; }

  /// The memory of `make_schedule`; null until the plan is prepared.
  void* schedule() const;

 private:
  friend class Registry;
  struct Preparation;

  void check_arrays(const Tensors& tensors, const Execution& execution) const;
  void check_schedule(Stream stream) const;

  std::shared_ptr<Preparation> preparation_;
  Request request_;
  std::shared_ptr<const Selection> selection_;
  bool takes_unaligned_ = false;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;
  virtual Capabilities capabilities() const { return {}; }

  /// For a backend that serves more than one kind of device: what it declares for this one.
  virtual Capabilities capabilities_on(DeviceType /*device*/) const { return capabilities(); }

  /// For one that wraps a library: what to install, and the version that is installed.
  virtual std::string_view package() const { return {}; }
  virtual std::string version() const { return {}; }

  /// Why it cannot run on this present device, whatever is asked: a missing library, say. Every
  /// candidate is asked, so it should be cheap, and the answer is remembered.
  virtual std::optional<std::string> unavailable(const DeviceInfo& /*device*/) const { return {}; }

  /// The costly part of starting, for a backend that is about to be chosen. It may be called
  /// again, from any thread. Throws `Declined` to be reported as unavailable.
  virtual void load(const DeviceInfo& /*device*/) const {}

  /// Called only for a request that the capabilities cover. Throws `Declined` to pass it on.
  virtual std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& device) const = 0;

  /// Called before `plan`, unless the backend is forced. Throws `Declined` for a request that it
  /// can serve, but too slowly to be chosen for.
  virtual void vet(const Request& /*request*/, const DeviceInfo& /*device*/) const {}

  /// Whether its first plan of each kind must pass a small case beside `cuda` or `cpu`.
  virtual bool needs_trial(const DeviceInfo& /*device*/) const { return false; }
};

}  // namespace regard
