// Numbers the namespaces, so that an entry spends four bytes on its own.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

namespace kvpool {

using NamespaceId = std::array<uint8_t, 16>;

class Names {
 public:
  static constexpr uint32_t kEmpty = 0;  // Nothing is ever stored under this number.

  const std::map<NamespaceId, uint32_t>& numbers() const { return numbers_; }
  uint32_t end() const { return names_.size(); }
  const NamespaceId& id(uint32_t space) const { return names_[space].id; }
  bool is_retired(uint32_t space) const { return names_[space].is_retired; }

  uint32_t find(const NamespaceId& id) const {
    auto found = numbers_.find(id);
    return found == numbers_.end() ? kEmpty : found->second;
  }

  // The id must be absent. `is_unused(space)` says whether a number can be given out again.
  template <class IsUnused>
  uint32_t add(const NamespaceId& id, IsUnused is_unused) {
    if (free_.empty() && names_.size() >= collect_at_) collect(is_unused);
    if (free_.empty()) free_.push_back(names_.size()), names_.emplace_back();
    const uint32_t space = free_.back();
    free_.pop_back();
    names_[space] = {id, false};
    return numbers_[id] = space;
  }

  // From now on no call finds the number, and so none finds the entries that bear it.
  void retire(uint32_t space) {
    if (!is_retired(space)) numbers_.erase(id(space)), names_[space].is_retired = true;
  }

 private:
  struct Name {
    NamespaceId id;
    bool is_retired = true;
  };

  template <class IsUnused>
  void collect(IsUnused is_unused) {
    for (uint32_t space = 1; space < names_.size(); ++space)
      if (is_unused(space)) retire(space), free_.push_back(space);
    collect_at_ = std::max(collect_at_, 2 * (names_.size() - free_.size()));
  }

  std::map<NamespaceId, uint32_t> numbers_;
  std::vector<Name> names_{1};
  std::vector<uint32_t> free_;
  size_t collect_at_ = 1024;
};

}  // namespace kvpool
