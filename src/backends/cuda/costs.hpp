// Written by bench/fit_costs.py.
#pragma once

#include "gpu/host/cost.hpp"

namespace regard::cuda {

inline constexpr gpu::BackendCosts kBackendCosts{5, 0.3, 1000, 3000, 1000, 10};
inline constexpr auto kTileCosts = std::to_array<gpu::NamedCosts>({
    {"none", {}},
});

}  // namespace regard::cuda
