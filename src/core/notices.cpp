#include "regard/notices.hpp"

#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

namespace regard {
namespace {

struct Notices {
  std::mutex mutex;
  std::set<std::string> subjects;
  std::function<void(const std::string&)> handler;
};

Notices& notices() {
  static auto* const state = new Notices;
  return *state;
}

}  // namespace

void set_notice_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(notices().mutex);
  notices().handler = std::move(handler);
}

void notify_once(const std::string& subject, const std::string& notice) {
  std::unique_lock lock(notices().mutex);
  if (!notices().subjects.insert(subject).second) return;
  const auto handler = notices().handler;
  lock.unlock();  // A handler may wait for a lock of its own, as Python's does.
  if (handler) {
    handler(notice);
  } else {
    std::fprintf(stderr, "regard: %s\n", notice.c_str());
  }
}

}  // namespace regard
