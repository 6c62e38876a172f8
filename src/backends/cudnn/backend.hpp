#pragma once

#include <memory>
#include <string_view>

#include "regard/backend.hpp"

namespace regard::cudnn {

inline constexpr std::string_view kName = "cudnn";

std::shared_ptr<const Backend> make_backend();

}  // namespace regard::cudnn
