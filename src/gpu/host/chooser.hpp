// Choosing a tile, and whether to split keys. It needs no GPU, and any choice is right for any
// lengths.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/host/cost.hpp"
#include "regard/backend.hpp"

namespace regard::gpu {

enum class Fit : std::uint8_t { no, with_slow_loads, yes };

/// What a backend offers.
struct Menu {
  std::string_view name;
  Capabilities capabilities;  // `add` gives it the features of each tile.
  BackendCosts costs;
  std::span<const NamedCosts> fitted;
  /// The backend's own conditions, for a variant whose sizes and `Support` cover the request.
  Fit (*fit)(const Variant&, const Request&, const DeviceInfo&);
  /// Null in a build without its kernels, which can still select for a described GPU.
  std::unique_ptr<Plan> (*make_plan)(const Request&, const DeviceInfo&, const Candidate&){};
  std::vector<Variant> variants{};

  /// A variant that `fitted` does not name yet can be forced, but is never preferred.
  void add(std::string_view kind, std::string_view suffix, std::size_t kernel, const Tile& tile,
           bool paired = false);
};

/// Every way to run the request.
std::vector<Candidate> list_candidates(const Menu& menu, const Request& request,
                                       const DeviceInfo& device);

/// Not if a narrower tile of its shape fits too, or any tile under half as wide. Nor for a pair
/// whose second block would have no rows, or for whole keys where one long sequence may be
/// decoding, or for a tile that straddles the blocks of a mask where another would not, or for one
/// that has an SM to itself but items for over half of them.
bool contends(const Candidate& candidate, std::span<const Candidate> all, const Request& request,
              const Guess& guess, int multiprocessors);

/// The one that should finish first. Throws `Declined` if there is none.
Candidate choose(const Menu& menu, const Request& request, const DeviceInfo& device);

/// The menu must outlive it, and its plans.
std::shared_ptr<const Backend> make_backend(const Menu& menu);

/// For tests and for fitting costs: this thread's plans take the candidate of this name or are
/// declined, until it is given an empty one.
void force_candidate(std::string name, std::optional<Cutting> cutting = {});

}  // namespace regard::gpu
