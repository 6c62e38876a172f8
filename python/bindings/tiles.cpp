// The GPU backends' tiles and costs, for the tests and for bench/fit_costs.py. None of it is API.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>

#include "backends/cuda/backend.hpp"
#include "backends/hopper/backend.hpp"
#include "bindings.hpp"
#include "core/text.hpp"
#include "options.hpp"

namespace regard::python {
namespace {

template <class Costs>
using Numbers = std::array<double, sizeof(Costs) / sizeof(double)>;

using RunAndStrips = std::pair<int, bool>;

std::optional<gpu::Cutting> cutting_of(const std::optional<RunAndStrips>& given) {
  if (!given) return std::nullopt;
  if (given->first < 1) fail("a run has at least one key tile");
  return gpu::Cutting{given->first, given->second};
}

const gpu::Menu& menu_of(const std::string& backend) {
  if (backend != "hopper" && backend != "cuda") fail("backend '", backend, "' has no tiles");
  return backend == "hopper" ? hopper::menu() : cuda::menu();
}

nb::list variants(const std::string& backend) {
  nb::list all;
  for (const gpu::Variant& variant : menu_of(backend).variants) {
    nb::dict entry;
    entry["name"] = variant.name;
    entry["head_size"] = variant.tile.head_size;
    entry["value_size"] = variant.tile.value_size;
    entry["rows"] = variant.tile.rows;
    entry["keys"] = variant.tile.keys;
    entry["packed"] = variant.tile.packed;
    entry["costs"] = std::bit_cast<Numbers<gpu::TileCosts>>(variant.costs);
    all.append(entry);
  }
  return all;
}

/// The ways to run one call, whose arrays may lie on any device. Only slopes and scales on the host
/// are read, so it keeps its options alive.
struct Candidates {
  Candidates(const std::string& backend, nb::handle q, nb::handle k, nb::handle v,
             const nb::dict& options, const std::vector<std::array<double, 3>>& sequences,
             int multiprocessors)
      : menu(menu_of(backend)), device{.compute_capability = 90, .cores = multiprocessors} {
    Call call("q", q, Py_None);
    request = make_request({call.first().view, call.array("k", k).view, call.array("v", v).view},
                           parse_options(call, options, Access::read).options);
    listed = gpu::list_candidates(menu, request, device);
    guesses = sequences.empty() ? gpu::guess_lengths(request) : std::vector<gpu::Guess>(1);
    for (const auto& [count, queries, keys] : sequences)
      guesses[0].push_back({count, queries, keys});
  }

  std::vector<std::string> names() const {
    std::vector<std::string> all(listed.size());
    std::ranges::transform(listed, all.begin(), &gpu::Candidate::name);
    return all;
  }

  std::vector<RunAndStrips> cuttings(std::size_t index) const {
    std::vector<RunAndStrips> all;
    for (const auto [run, strips] :
         gpu::list_cuttings(request, guesses[0], listed.at(index), device.cores))
      all.emplace_back(run, strips);
    return all;
  }

  double estimate(std::size_t index, const Numbers<gpu::TileCosts>& tile,
                  const Numbers<gpu::BackendCosts>& backend,
                  const std::optional<RunAndStrips>& cutting) const {
    gpu::Candidate candidate = listed.at(index);
    candidate.cutting = cutting_of(cutting);
    gpu::Variant variant = *candidate.variant;
    variant.costs = std::bit_cast<gpu::TileCosts>(tile);
    candidate.variant = &variant;
    return gpu::estimate(request, guesses, candidate, std::bit_cast<gpu::BackendCosts>(backend),
                         device.cores);
  }

  const gpu::Menu& menu;
  DeviceInfo device;
  Request request;
  std::vector<gpu::Guess> guesses;  // Or the real lengths, if given.
  std::vector<gpu::Candidate> listed;
};

}  // namespace

void bind_tiles(nb::module_& module) {
  nb::module_ tiles = module.def_submodule("tiles");
  tiles.def("variants", variants);
  tiles.def("costs", [](const std::string& backend) {
    return std::bit_cast<Numbers<gpu::BackendCosts>>(menu_of(backend).costs);
  });
  tiles.def(
      "force",
      [](std::string name, const std::optional<RunAndStrips>& cutting) {
        gpu::force_candidate(std::move(name), cutting_of(cutting));
      },
      nb::arg("name"), nb::arg("cutting") = nb::none());
  nb::class_<Candidates>(tiles, "Candidates")
      .def(nb::init<const std::string&, nb::handle, nb::handle, nb::handle, const nb::dict&,
                    const std::vector<std::array<double, 3>>&, int>(),
           nb::keep_alive<1, 6>())
      .def_prop_ro("names", &Candidates::names)
      .def_prop_ro("chosen",
                   [](const Candidates& self) {
                     return gpu::choose(self.menu, self.request, self.device).name();
                   })
      .def("contends",
           [](const Candidates& self, std::size_t index) {
             return gpu::contends(self.listed.at(index), self.listed, self.request,
                                  gpu::guess_lengths(self.request)[0], self.device.cores);
           })
      .def("cuttings", &Candidates::cuttings)
      .def("estimate", &Candidates::estimate, nb::arg("index"), nb::arg("tile"), nb::arg("backend"),
           nb::arg("cutting") = nb::none());
}

}  // namespace regard::python
