// The list of options reaches each field of `Options` once.
#include "core/option_list.hpp"

#include <set>
#include <string_view>

#include "support.hpp"

namespace regard::test {
namespace {

/// Stands for a field of any type, so that an aggregate's fields can be counted.
struct AnyField {
  template <class Field>
  operator Field() const;
};

template <class Aggregate, class... Fields>
constexpr std::size_t count_fields() {
  if constexpr (requires { Aggregate{Fields{}..., AnyField{}}; }) {
    return count_fields<Aggregate, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

TEST(OptionList, VisitsEachFieldOnceUnderANameOfItsOwn) {
  const Options options;
  std::set<std::string_view> names;
  std::set<const void*> fields;
  std::size_t visits = 0;
  for_each_option(options, [&](std::string_view name, const auto& field, auto... /*elements*/) {
    names.insert(name);
    fields.insert(&field);
    ++visits;
  });
  EXPECT_EQ(visits, count_fields<Options>());
  EXPECT_EQ(names.size(), visits);
  EXPECT_EQ(fields.size(), visits);
}

}  // namespace
}  // namespace regard::test
