// The whole C++ API.
#pragma once

#include "regard/attention.hpp"
#include "regard/backend.hpp"
#include "regard/capabilities.hpp"
#include "regard/config.hpp"
#include "regard/cudnn.hpp"
#include "regard/errors.hpp"
#include "regard/merge.hpp"
#include "regard/platform.hpp"
#include "regard/request.hpp"
#include "regard/rotary.hpp"
#include "regard/selection.hpp"
#include "regard/tensor.hpp"
#include "regard/write_kv.hpp"
