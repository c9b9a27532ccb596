// Keeps the replicas of one tier: the places that blocks have beside their primary ones.
#pragma once

#include <unordered_map>
#include <vector>

#include "kvpool_server/master/native/index/entry_list.h"

namespace kvpool {

// The replicas of each block, and of each segment. There are two kinds.
//
// - A spare only makes reads quicker. A segment evicts its spares before any block.
// - A backup keeps a shared head through the loss of a host. It stays for as long as its block
//   does, unless its segment has nothing else to evict. A block has at most one.
class Replicas {
 public:
  explicit Replicas(Index& index) : index_(index) {}

  void add_segment(SegmentSlot slot) {
    if (slot >= segments_.size())
      segments_.resize(slot + 1, {EntryList(index_), EntryList(index_)});
  }

  // Only for a block that has some.
  const std::vector<EntryId>& of(EntryId primary) const { return by_primary_.at(primary); }

  // Both return kNoEntry if the segment has none.
  EntryId oldest_spare(SegmentSlot slot) const { return segments_[slot].spares.oldest(); }
  EntryId oldest_backup(SegmentSlot slot) const { return segments_[slot].backups.oldest(); }

  uint64_t spare_bytes(SegmentSlot slot) const { return segments_[slot].spare_bytes; }
  uint64_t backup_bytes() const { return backup_bytes_; }

  // Adds a spare, whose entry has its place and its parent.
  void add(EntryId id) {
    const EntryId primary = index_[id].parent;
    by_primary_[primary].push_back(id);
    index_[primary].has_replicas = true;
    link(id);
  }

  void remove(EntryId id) {
    set_backup(id, false);
    unlink(id);
    const EntryId primary = index_[id].parent;
    std::erase(by_primary_.at(primary), id);
    if (!by_primary_.at(primary).empty()) return;
    by_primary_.erase(primary);
    index_[primary].has_replicas = false;
  }

  // Makes it the newest of its kind in its segment.
  void touch(EntryId id) {
    unlink(id);
    link(id);
  }

  // Changes a replica's kind. To make a backup, its block must have none.
  void set_backup(EntryId id, bool is_backup) {
    Entry& replica = index_[id];
    if (replica.is_backup == is_backup) return;
    unlink(id);
    replica.is_backup = is_backup;
    index_[replica.parent].is_backup = is_backup;
    link(id);
  }

 private:
  // Each list is in the order of last use.
  struct SegmentReplicas {
    EntryList spares;
    EntryList backups;
    uint64_t spare_bytes = 0;
  };

  EntryList& list_of(const Entry& replica) {
    return replica.is_backup ? segments_[replica.slot].backups : segments_[replica.slot].spares;
  }

  uint64_t& bytes_of(const Entry& replica) {
    return replica.is_backup ? backup_bytes_ : segments_[replica.slot].spare_bytes;
  }

  void link(EntryId id) {
    list_of(index_[id]).add_as_newest(id);
    bytes_of(index_[id]) += index_[id].size;
  }

  void unlink(EntryId id) {
    list_of(index_[id]).remove(id);
    bytes_of(index_[id]) -= index_[id].size;
  }

  Index& index_;
  std::unordered_map<EntryId, std::vector<EntryId>> by_primary_;
  std::vector<SegmentReplicas> segments_;  // By slot.
  uint64_t backup_bytes_ = 0;
};

}  // namespace kvpool
