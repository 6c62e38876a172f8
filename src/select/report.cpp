#include <sstream>

#include "core/text.hpp"
#include "regard/selection.hpp"

namespace regard {
namespace {

std::string headline(const Selection& selection) {
  const bool forced = !selection.forced_by.empty();
  const std::string source = selection.forced_by == "backend" ? "backend=" : selection.forced_by;
  if (!selection.backend.empty()) {
    const std::string order = selection.profile.empty()
                                  ? "this platform's order"
                                  : "the order of the profile " + selection.profile;
    return concat(selection.backend, " on ", selection.platform, ": ",
                  forced ? "forced by " + source : "the first in " + order + " that fits");
  }
  if (!forced) return concat("no backend on ", selection.platform, " fits");
  return concat("the backend forced by ", source, " does not fit on ", selection.platform);
}

}  // namespace

std::string to_string(const Selection& selection) {
  std::ostringstream report = text_stream();
  report << headline(selection) << "\n  for " << to_string(selection.config);
  for (const auto& [backend, reasons] : selection.rejected) {
    report << "\n  not " << backend << ':';
    for (const Reason& reason : reasons) report << "\n    - " << reason.message;
  }
  if (!selection.alternatives.empty()) {
    report << "\n  also fit, later in the order: " << join(selection.alternatives);
  }
  for (const std::string& note : selection.notes) report << "\n  note: " << note;
  return report.str();
}

Unsupported::Unsupported(const Selection& selection)
    : InvalidArgument(to_string(selection)),
      selection_(std::make_shared<const Selection>(selection)) {}

}  // namespace regard
