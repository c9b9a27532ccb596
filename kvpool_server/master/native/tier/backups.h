// Decides which blocks get a backup: a replica on a second host, for a head that many prompts
// share.
#pragma once

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <vector>

#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// The backups of the memory tier that are still to be made, and the limit on all of them.
class Backups {
 public:
  explicit Backups(Tier& memory) : memory_(memory) {}

  // Returns the blocks to copy, from the start of the prompt to its shared head `head`. They count
  // as pending until end(). It leaves out those past the limit.
  std::vector<EntryId> begin(EntryId head) {
    std::vector<EntryId> lacking;
    for (EntryId id = head; id; id = memory_.entry(id).parent) {
      if (!memory_.entry(id).is_backup && memory_.is_hit(id)) lacking.push_back(id);
    }
    if (lacking.empty()) return {};
    const bool is_very_shared = memory_.entry(head).ref_count >= kVerySharedChildren;
    const uint64_t limit_bytes =
        memory_.segments().live_bytes() / (is_very_shared ? kVerySharedParts : kSharedParts);
    std::vector<EntryId> to_copy;
    for (EntryId id : lacking | std::views::reverse) {
      const Entry& entry = memory_.entry(id);
      if (pending_.contains(entry.write_id)) continue;
      if (memory_.replicas().backup_bytes() + pending_bytes_ + entry.size > limit_bytes) break;
      if (keep_a_spare(id)) continue;
      if (!has_target(entry.slot)) break;
      pending_[entry.write_id] = entry.size;
      pending_bytes_ += entry.size;
      to_copy.push_back(id);
    }
    return to_copy;
  }

  // Ends a pending backup, whether or not it was made.
  void end(uint64_t write_id) { pending_bytes_ -= pending_.extract(write_id).mapped(); }

  // Makes a backup of a spare that would outlast the block's host. Returns whether it has one now.
  bool keep_a_spare(EntryId id) {
    const Entry& entry = memory_.entry(id);
    if (entry.is_backup || !entry.has_replicas) return entry.is_backup;
    const std::vector<SegmentSlot> near = memory_.segments().failure_domain(entry.slot);
    for (EntryId replica : memory_.replicas().of(id)) {
      if (!memory_.segment_of(replica).accepts_blocks()) continue;
      if (std::ranges::count(near, memory_.entry(replica).slot)) continue;
      memory_.replicas().set_backup(replica, true);
      return true;
    }
    return false;
  }

  // Whether the block has a backup that would be lost together with this segment.
  bool is_lost_with(EntryId id, SegmentSlot slot) const {
    if (!memory_.entry(id).is_backup) return false;
    const std::vector<SegmentSlot> near = memory_.segments().failure_domain(slot);
    return std::ranges::any_of(memory_.replicas().of(id), [&](EntryId replica) {
      const Entry& entry = memory_.entry(replica);
      return entry.is_backup && std::ranges::count(near, entry.slot);
    });
  }

 private:
  // Backups take at most one part in so many of the memory. The larger share is kept for heads with
  // very many children, so that those with few cannot keep them out.
  static constexpr uint64_t kSharedParts = 32;
  static constexpr uint64_t kVerySharedParts = 16;
  static constexpr uint32_t kVerySharedChildren = 16;

  // Whether any other segment accepts blocks.
  bool has_target(SegmentSlot source) const {
    const SegmentSet& segments = memory_.segments();
    for (size_t slot = 0; slot < segments.slot_count(); ++slot) {
      if (slot != source && segments[slot].accepts_blocks()) return true;
    }
    return false;
  }

  Tier& memory_;
  std::unordered_map<uint64_t, uint32_t> pending_;  // Each block's size, by its write id.
  uint64_t pending_bytes_ = 0;
};

}  // namespace kvpool
