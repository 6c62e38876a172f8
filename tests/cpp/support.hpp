// What the unit tests share.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "regard/regard.hpp"

namespace regard::test {

using Names = std::vector<std::string>;

inline Names codes(const std::vector<Reason>& reasons) {
  Names found;
  for (const Reason& reason : reasons) found.push_back(reason.code);
  return found;
}

inline testing::AssertionResult holds(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << part << "\" is not in \"" << text << '"';
}

/// Whether `call` throws an `Error` whose message holds `part`.
template <class Error = InvalidArgument, class Call>
testing::AssertionResult fails_with(std::string_view part, const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return holds(error.what(), part);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace regard::test
