// Gives each namespace id a number, so that an entry stores 4 bytes for its namespace and not 16.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

using NamespaceId = std::array<uint8_t, 16>;

// Nothing is ever stored under this number, so every key misses in it.
constexpr NamespaceNumber kUnknownNamespace = 0;

// A two-way map between namespace ids and numbers. A number that no entry has is used again.
class NamespaceRegistry {
 public:
  // The namespaces that are not retired.
  const std::map<NamespaceId, NamespaceNumber>& numbers() const { return numbers_; }

  // One more than the highest number.
  NamespaceNumber end_number() const { return registrations_.size(); }

  const NamespaceId& id(NamespaceNumber ns) const { return registrations_[ns].id; }
  bool is_retired(NamespaceNumber ns) const { return registrations_[ns].is_retired; }

  // Returns kUnknownNamespace if the id has no number.
  NamespaceNumber find(const NamespaceId& id) const {
    const auto found = numbers_.find(id);
    return found == numbers_.end() ? kUnknownNamespace : found->second;
  }

  // Numbers an id that has no number. `is_unused(ns)` says whether no entry has that number.
  template <class IsUnused>
  NamespaceNumber add(const NamespaceId& id, IsUnused is_unused) {
    if (free_numbers_.empty() && registrations_.size() >= collect_at_size_) {
      collect_unused(is_unused);
    }
    if (free_numbers_.empty()) {
      free_numbers_.push_back(registrations_.size());
      registrations_.emplace_back();
    }
    const NamespaceNumber ns = free_numbers_.back();
    free_numbers_.pop_back();
    registrations_[ns] = {.id = id, .is_retired = false};
    numbers_[id] = ns;
    return ns;
  }

  // Separates a number from its id. From now on find() does not return the number, so no call
  // finds the entries that have it. That is how a purge takes effect at once.
  void retire(NamespaceNumber ns) {
    if (is_retired(ns)) return;
    numbers_.erase(id(ns));
    registrations_[ns].is_retired = true;
  }

 private:
  struct Registration {
    NamespaceId id;
    bool is_retired = true;
  };

  template <class IsUnused>
  void collect_unused(IsUnused is_unused) {
    for (NamespaceNumber ns = 1; ns < registrations_.size(); ++ns) {
      if (!is_unused(ns)) continue;
      retire(ns);
      free_numbers_.push_back(ns);
    }
    const size_t used_count = registrations_.size() - free_numbers_.size();
    collect_at_size_ = std::max(collect_at_size_, 2 * used_count);
  }

  std::map<NamespaceId, NamespaceNumber> numbers_;
  // By number. The first is kUnknownNamespace's.
  std::vector<Registration> registrations_ = std::vector<Registration>(1);
  std::vector<NamespaceNumber> free_numbers_;
  size_t collect_at_size_ = 1024;
};

}  // namespace kvpool
