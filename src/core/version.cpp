#include "regard/version.hpp"

std::string_view regard::version() { return REGARD_VERSION; }
