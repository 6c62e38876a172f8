// `select`, `backends`, `platforms` and `use_profile`.
#include "regard/selection.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "regard/backend.hpp"
#include "regard/profile.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

using namespace nb::literals;

nb::object text_or_none(const std::string& text) {
  return text.empty() ? nb::none() : nb::object(to_str(text));
}

nb::list to_list(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_str(text));
  return list;
}

nb::dict backends(nb::handle platform) {
  discover_plugins();
  nb::dict all;
  for (const Backend* backend : Registry::global().backends()) {
    if (platform.is_none()) {
      all[to_str(backend->name())] = to_python(backend->capabilities());
      continue;
    }
    const DeviceType device = to_platform(platform).info().device.type;
    const Capabilities declared = backend->capabilities_on(device);
    if (declared.device == device) all[to_str(backend->name())] = to_python(declared);
  }
  return all;
}

/// Each present platform's name, and its product's.
nb::dict platforms() {
  discover_plugins();
  nb::dict products;
  for (const Platform* present : available_platforms()) {
    products[to_str(present->name())] = present->info().product;
  }
  return products;
}

std::shared_ptr<const Profile> to_profile(std::string_view name, nb::handle path) {
  return path.is_none() ? nullptr : read_profile(to_path(name, path));
}

nb::object select_backend(nb::handle config, nb::handle platform, nb::handle backend,
                          nb::handle without, nb::handle profile) {
  if (!nb::isinstance<Config>(config)) wrong_type("config", config, "a regard.Config");
  SelectOptions options{.backend = to_backend(backend), .profile = to_profile("profile", profile)};
  if (!without.is_none()) {
    if (nb::isinstance<nb::str>(without) || !nb::isinstance<nb::iterable>(without)) {
      wrong_type("without", without, "a list of names");
    }
    for (const nb::handle name : without) {
      options.without.emplace_back(to_text("an entry of without", name));
    }
  }
  return to_python(*select(nb::cast<Config>(config), to_platform(platform), options));
}

}  // namespace

const Platform& to_platform(nb::handle name) {
  discover_plugins();
  if (!name.is_none()) return platform(to_text("platform", name));
  for (const Platform* present : available_platforms()) {
    if (present->info().device.type == DeviceType::cuda) return *present;
  }
  return platform(Device{});
}

nb::object to_python(const Selection& selection) {
  static constinit Imported record("regard._reports", "Selection");
  static constinit Imported reason("regard._reports", "Reason");
  nb::dict rejected;
  for (const auto& [backend, reasons] : selection.rejected) {
    nb::list sentences;
    for (const auto& [code, message] : reasons) sentences.append(reason(code, to_str(message)));
    rejected[to_str(backend)] = sentences;
  }
  return record("config"_a = Config(selection.config), "platform"_a = selection.platform,
                "backend"_a = selection.backend, "forced_by"_a = text_or_none(selection.forced_by),
                "profile"_a = text_or_none(selection.profile), "rejected"_a = rejected,
                "alternatives"_a = to_list(selection.alternatives),
                "block_size"_a = selection.block_size, "notes"_a = to_list(selection.notes),
                "_report"_a = to_str(to_string(selection)));
}

void bind_selection(nb::module_& module) {
  module.def("select", select_backend, "config"_a.none(), "platform"_a.none(), "backend"_a.none(),
             "without"_a.none(), "profile"_a.none());
  module.def(
      "use_profile", [](nb::handle path) { use_profile(to_profile("path", path)); },
      "path"_a.none());
  module.def("backends", backends, "platform"_a.none());
  module.def("platforms", platforms);
  module.def("built_with_cuda", built_with_cuda);
}

}  // namespace regard::python
