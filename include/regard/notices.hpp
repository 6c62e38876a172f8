// What a user should hear about although no call has failed.
#pragma once

#include <functional>
#include <string>

namespace regard {

/// Notices go to standard error until a handler is set, and again once it is null. It may be
/// called on any thread.
void set_notice_handler(std::function<void(const std::string&)> handler);

/// Gives the notice, unless this process has already given one on the same `subject`.
void notify_once(const std::string& subject, const std::string& notice);

}  // namespace regard
