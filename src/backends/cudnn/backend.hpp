#pragma once

#include <memory>

#include "regard/backend.hpp"

namespace regard::cudnn {

std::shared_ptr<const Backend> make_backend();

}  // namespace regard::cudnn
