// A bounded cache of things that are slow to build.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>

#include "regard/errors.hpp"

namespace regard::cudnn {

/// Thread-safe. When full it drops the value that has gone longest unused, which lives on for as
/// long as anyone holds it.
template <class Key, class Value>
class Cache {
 public:
  explicit Cache(std::size_t capacity) : capacity_(capacity) {}

  /// The value for `key`, from `build()` if there is none. Callers with one key wait for one
  /// build, and hold up no others. A build that throws `Declined` is not tried again, since
  /// being refused can take as long as building.
  template <class Build>
  std::shared_ptr<const Value> get(const Key& key, Build build) {
    const std::shared_ptr<Entry> entry = entry_for(key);
    const std::lock_guard lock(entry->building);
    if (entry->refusal) std::rethrow_exception(entry->refusal);
    try {
      if (entry->value == nullptr) entry->value = build();
    } catch (const Declined&) {
      entry->refusal = std::current_exception();
      throw;
    }
    return entry->value;
  }

 private:
  struct Entry {
    std::mutex building;  // Guards the next two.
    std::shared_ptr<const Value> value;
    std::exception_ptr refusal;
    std::uint64_t last_use = 0;  // Guarded by the cache's mutex.
  };

  std::shared_ptr<Entry> entry_for(const Key& key) {
    std::shared_ptr<Entry> dropped;  // Declared first, so destroyed after the lock is released.
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Entry> entry;
    if (const auto found = entries_.find(key); found != entries_.end()) {
      entry = found->second;
    } else {
      entry = entries_.emplace(key, std::make_shared<Entry>()).first->second;
    }
    entry->last_use = ++uses_;
    if (entries_.size() > capacity_) {
      auto oldest = entries_.begin();
      for (auto other = oldest; other != entries_.end(); ++other) {
        if (other->second->last_use < oldest->second->last_use) oldest = other;
      }
      dropped = std::move(entries_.extract(oldest).mapped());
    }
    return entry;
  }

  std::size_t capacity_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Entry>> entries_;
  std::uint64_t uses_ = 0;
};

}  // namespace regard::cudnn
