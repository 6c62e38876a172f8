#include "select/profile_text.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <vector>

#include "core/text.hpp"

namespace regard::selecting {
namespace {

constexpr std::string_view kSignature = "regard-profile";
constexpr std::string_view kFormat = "1";

/// Removes and returns what comes before the first `separator`, or all if there is none.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

void read_value(int& field, std::string_view text) {
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), field);
  if (error != std::errc{} || stop != text.end()) fail("'", text, "' is not a number");
}

void read_value(bool& field, std::string_view text) {
  if (text != "0" && text != "1") fail("'", text, "' is neither 0 nor 1");
  field = text == "1";
}

void read_value(std::optional<int>& field, std::string_view text) {
  read_value(field.emplace(), text);
}
void read_value(DType& field, std::string_view text) { field = parse_dtype(text); }
void read_value(AttnType& field, std::string_view text) { field = parse_attn_type(text); }

template <class Value>
std::string spell(std::string_view name, const Value& value) {
  return concat(' ', name, '=', value);
}

/// A flag that is off is left out, so a field that a later release adds reads as off.
std::string spell(std::string_view name, bool value) { return value ? spell(name, 1) : ""; }
std::string spell(std::string_view name, std::optional<int> value) {
  return value ? spell(name, *value) : "";
}

Config read_layer(std::string_view text) {
  Config layer{.causal = false};
  while (!text.empty()) {
    std::string_view value = take_until(text, ' ');
    const std::string_view key = take_until(value, '=');
    bool known = false;
    for_each_field(layer, [&](std::string_view name, auto& field) {
      if (name != key) return;
      read_value(field, value);
      known = true;
    });
    if (!known) fail("a layer has no field '", key, "'");
  }
  validate(layer);
  return layer_of(layer);
}

std::vector<std::string> read_names(std::string_view text, const Profile& profile) {
  std::vector<std::string> names;
  while (!text.empty()) {
    names.emplace_back(take_until(text, ' '));
    if (!profile.versions.contains(names.back())) {
      fail("no 'backend' line introduces '", names.back(), "'");
    }
  }
  return names;
}

void read_record(std::string_view keyword, std::string_view value, Profile& profile) {
  if (keyword == "release") {
    profile.release = value;
  } else if (keyword == "device") {
    profile.device = value;
  } else if (keyword == "backend") {
    const std::string name(take_until(value, ' '));
    profile.versions[name] = value;
  } else if (keyword == "layer") {
    profile.layers.push_back({read_layer(value)});
  } else if (keyword == "ranking" || keyword == "failed") {
    if (profile.layers.empty()) fail("'", keyword, "' comes before any layer");
    TunedLayer& tuned = profile.layers.back();
    (keyword == "ranking" ? tuned.ranking : tuned.failed) = read_names(value, profile);
  } else if (!keyword.empty()) {
    fail("'", keyword, "' is not a keyword");
  }
}

std::string_view take_line(std::string_view& text) {
  std::string_view line = take_until(text, '\n');
  if (line.ends_with('\r')) line.remove_suffix(1);
  return line;
}

}  // namespace

std::string format_profile(const Profile& profile) {
  std::ostringstream text = text_stream();
  text << kSignature << ' ' << kFormat << "\nrelease " << profile.release << "\ndevice "
       << profile.device << '\n';
  for (const auto& [name, version] : profile.versions) {
    text << "backend " << name << (version.empty() ? "" : " ") << version << '\n';
  }
  const auto list = [&](std::string_view keyword, const std::vector<std::string>& names) {
    if (names.empty()) return;
    text << keyword;
    for (const std::string& name : names) text << ' ' << name;
    text << '\n';
  };
  for (const auto& [layer, ranking, failed] : profile.layers) {
    text << "layer";
    for_each_field(layer, [&](std::string_view name, auto value) { text << spell(name, value); });
    text << '\n';
    list("ranking", ranking);
    list("failed", failed);
  }
  text << "end\n";
  return text.str();
}

Profile parse_profile(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::string_view format = take_line(text);
  if (take_until(format, ' ') != kSignature) fail("it does not begin with '", kSignature, "'");
  if (format != kFormat) {
    fail("its format is '", printable(format), "', and this release reads format ", kFormat);
  }
  Profile profile;
  for (int number = 2; !text.empty(); ++number) {
    std::string_view value = take_line(text);
    const std::string_view keyword = take_until(value, ' ');
    try {
      if (keyword != "end") {
        read_record(keyword, value, profile);
        continue;
      }
      if (text.find_first_not_of("\r\n") != std::string_view::npos) fail("text follows 'end'");
      if (profile.release.empty() || profile.device.empty()) fail("release or device is missing");
      return profile;
    } catch (const InvalidArgument& fault) {
      fail("line ", number, ": ", printable(fault.what()));
    }
  }
  fail("it is cut short: there is no 'end' line");
}

}  // namespace regard::selecting
