#include "python_backend.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "core/callers_form.hpp"
#include "core/devices.hpp"
#include "core/option_list.hpp"
#include "core/text.hpp"
#include "gil.hpp"
#include "loans.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

/// A Python object that may be let go of on any thread.
class Held {
 public:
  explicit Held(nb::handle object) : object_(object.inc_ref()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  ~Held() {
    if (!nb::is_alive()) return;
    const Locked locked;
    object_.dec_ref();
  }

  nb::handle operator*() const { return object_; }

 private:
  nb::handle object_;
};

/// An error's own words if it is a `Declined`, and its type too if not. Call it only
/// while the error is being handled: an interrupt is thrown on.
std::string words_of(const nb::python_error& error) {
  static constinit Imported explain("regard._backend", "explain");
  if (!error.matches(PyExc_Exception)) throw;
  return nb::cast<std::string>(explain(error.value()));
}

/// Whatever a backend raises before it has run only takes it out of the running.
template <class Work>
auto declining(const Work& work) {
  const Locked locked;
  try {
    return unless_ending(work);
  } catch (const nb::python_error& error) {
    throw Declined(words_of(error));
  }
}

nb::object to_python(const DeviceInfo& device) {
  static constinit Imported record("regard._reports", "Device");
  return record(concat(device.device), to_str(device.product), device.compute_capability,
                device.cores);
}

/// An option that asks for nothing is left out, so a backend meets only those that it declared.
nb::dict to_python(Options options) {
  options.vision = options.validate = false;  // Selection and the core have dealt with these.
  nb::dict given;
  for_each_option(std::as_const(options),
                  Overloaded{
                      [&](const char* name, const TensorView& view, Elements) {
                        if (view) given[name] = Lender::lend(view);
                      },
                      [&](const char* name, const KvScale& scale) {
                        if (scale.value != 1) given[name] = scale.value;
                        if (scale.per_head) given[name] = Lender::lend(scale.per_head);
                      },
                      [&](const char* name, const Window& window) {
                        if (window != Window{})
                          given[name] = nb::make_tuple(window.left, window.right);
                      },
                      [&](const char* name, const BlockMaskSize& size) {
                        if (size != BlockMaskSize{})
                          given[name] = nb::make_tuple(size.rows, size.keys);
                      },
                      [&]<class Value>(const char* name, const std::optional<Value>& value) {
                        if (value) given[name] = *value;
                      },
                      [&](const char* name, bool flag) {
                        if (flag) given[name] = true;
                      },
                      [](const char*, const std::optional<AttnType>&) {},
                      [](const char*, const std::string& /*backend*/) {},
                  });
  return given;
}

class PythonPlan final : public Plan {
 public:
  PythonPlan(const Request& request, nb::handle run) : Plan(request), run_(run) {}

  /// It allocates through PyTorch, which would give a graph's memory to others.
  bool capturable() const override { return false; }

 private:
  void launch(const Tensors& tensors, const Execution& execution) const override {
    const auto [q, k, v, out, lse] = callers_tensors(tensors, request().batch);
    const Locked locked;
    try {
      const std::array loans{Lender::lend(q), Lender::lend(k), Lender::lend(v), Lender::lend(out),
                             Lender::lend(lse)};
      unless_ending([&] {
        (*run_)(loans[0], loans[1], loans[2], loans[3], loans[4], Lender::spare(tensors.out),
                reinterpret_cast<std::uintptr_t>(execution.stream));
      });
    } catch (const nb::python_error& error) {
      if (Lender::keeps(tensors.out)) throw;
      // Its traceback holds arrays whose memory is about to be freed.
      fail<DeviceError>("backend '", selection().backend, "' failed: ", words_of(error));
    }
  }

  void make_schedule(void* /*memory*/, Stream stream) const override {
    const Locked locked;
    // The planned arrays may be gone, so this one is empty, and only names the device.
    const TensorView nothing =
        TensorView::contiguous(nullptr, DType::boolean, {0}, request().tensors.q.device);
    unless_ending([&] {
      (*run_).attr("prepare")(Lender::lend(nothing), reinterpret_cast<std::uintptr_t>(stream));
    });
  }

  Held run_;
};

class PythonBackend final : public Backend {
 public:
  explicit PythonBackend(nb::handle bridge)
      : bridge_(bridge),
        name_(to_text("name", bridge.attr("name"))),
        package_(to_text("package", bridge.attr("package"))),
        is_adapter_(nb::cast<bool>(bridge.attr("is_adapter"))) {
    for (const nb::handle declared : bridge.attr("capabilities")) {
      const Capabilities capabilities = to_capabilities(declared);
      if (std::ranges::count(declared_, capabilities.device, &Capabilities::device) != 0) {
        fail("capabilities holds two entries for the device ", name_of(capabilities.device));
      }
      declared_.push_back(capabilities);
    }
    if (declared_.empty()) fail("capabilities is empty");
  }

  std::string_view name() const override { return name_; }
  std::string_view package() const override { return package_; }
  Capabilities capabilities() const override { return declared_.front(); }

  Capabilities capabilities_on(DeviceType device) const override {
    const auto found = std::ranges::find(declared_, device, &Capabilities::device);
    return found == declared_.end() ? capabilities() : *found;
  }

  std::string version() const override {
    try {
      return declining([&] { return printable(nb::str(method("version")()).c_str()); });
    } catch (const Declined&) {
      return {};
    }
  }

  std::optional<std::string> unavailable(const DeviceInfo& device) const override {
    try {
      declining([&] { method("probe")(to_python(device)); });
      return std::nullopt;
    } catch (const Declined& reason) {
      return reason.what();
    }
  }

  void load(const DeviceInfo& device) const override {
    declining([&] { method("load")(to_python(device)); });
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& /*device*/) const override {
    return declining([&] { return std::make_unique<PythonPlan>(request, ask("plan", request)); });
  }

  void vet(const Request& request, const DeviceInfo& /*device*/) const override {
    if (is_adapter_) declining([&] { ask("vet", request); });
  }

  bool needs_trial(const DeviceInfo& device) const override {
    return is_adapter_ && is_untried(device);
  }

 private:
  nb::object method(const char* name) const { return (*bridge_).attr(name); }

  nb::object ask(const char* name, const Request& request) const {
    const Tensors tensors = callers_tensors(request.tensors, request.batch);
    return method(name)(Lender::lend(tensors.q), Lender::lend(tensors.k), Lender::lend(tensors.v),
                        to_python(callers_options(request)));
  }

  Held bridge_;
  std::string name_;
  std::string package_;
  bool is_adapter_;
  std::vector<Capabilities> declared_;
};

}  // namespace

std::shared_ptr<const Backend> to_backend_object(nb::handle bridge) {
  return std::make_shared<PythonBackend>(bridge);
}

}  // namespace regard::python
