#pragma once

#include <memory>

#include "regard/backend.hpp"

namespace regard::cuda {

std::shared_ptr<const Backend> make_backend();

}  // namespace regard::cuda
