// Finds the pool's largest tags, and its largest and most read prefixes, a slice at a time.
#pragma once

#include <cstdlib>
#include <memory>
#include <tuple>
#include <vector>

#include "kvpool_server/master/native/tier/tiered_store.h"

namespace kvpool {

// The blocks that have one tag.
struct TagUsage {
  Tag tag;
  uint64_t blocks = 0, bytes = 0, disk_blocks = 0, disk_bytes = 0, retained_blocks = 0;
};

// A block with all those before it. Except for its size, it is described by its last block.
struct PrefixSummary {
  NamespaceId namespace_id;
  Key last_key;
  uint64_t blocks, bytes, reads, idle_ms;
  bool is_in_memory, is_on_disk;
  Label label;
};

// One pass over the labels and the entries. Other calls may run between its steps, so it is no
// snapshot: it may miss what changes meanwhile.
class Survey {
 public:
  // It keeps `count` rows of each kind.
  Survey(const TieredStore& store, size_t count) : store_(store), count_(count) {}

  // Returns true once the pass has ended.
  bool step() {
    if (!has_counted_tags_) {
      count_tags();
    } else if (tier_number_ < 2) {
      visit_entries();
    }
    return tier_number_ == 2;
  }

  uint64_t tag_count() const { return tag_count_; }
  const std::vector<TagUsage>& tags() const { return tags_; }
  std::vector<PrefixSummary> largest() const { return describe(largest_); }
  std::vector<PrefixSummary> most_read() const { return describe(most_read_); }

 private:
  static constexpr size_t kStepsPerSlice = 8192;

  // The last block of a prefix.
  struct Candidate {
    std::pair<uint64_t, uint64_t> rank;
    const Tier* tier;
    EntryId id;
    uint64_t write_id;
  };

  // Keeps the rows with the highest ranks, the highest first.
  template <class Row>
  void keep_if_high(std::vector<Row>& rows, const Row& row, auto rank_of) const {
    if (rows.size() == count_ && (rows.empty() || rank_of(row) <= rank_of(rows.back()))) return;
    rows.insert(std::ranges::upper_bound(rows, rank_of(row), std::greater(), rank_of), row);
    if (rows.size() > count_) rows.pop_back();
  }

  void count_tags() {
    const LabelTable& labels = store_.labels();
    auto item = labels.by_tag().lower_bound(next_tag_);
    for (size_t steps = 0; item != labels.by_tag().end(); ++item, ++steps) {
      if (steps == kStepsPerSlice / 8) {
        next_tag_ = *item;
        return;
      }
      const auto [digest, id] = *item;
      if (labels.is_expired(id)) continue;
      if (current_.tag.empty() || digest_of(current_.tag) != digest) {
        end_tag();
        for (const Tag& tag : labels[id].tags()) {
          if (digest_of(tag) == digest) current_.tag = tag;
        }
      }
      const LabelHolders &memory = labels.holders(id, false), &disk = labels.holders(id, true);
      current_.blocks += memory.blocks;
      current_.bytes += memory.bytes;
      current_.disk_blocks += disk.blocks;
      current_.disk_bytes += disk.bytes;
      if (labels.is_retained(id)) current_.retained_blocks += std::max(memory.blocks, disk.blocks);
    }
    end_tag();
    has_counted_tags_ = true;
  }

  void end_tag() {
    if (current_.blocks || current_.disk_blocks) {
      ++tag_count_;
      keep_if_high(tags_, current_,
                   [](const TagUsage& row) { return std::max(row.bytes, row.disk_bytes); });
    }
    current_ = {};
  }

  void visit_entries() {
    const Tier& tier = tier_number_ ? store_.disk() : store_.memory();
    if (!path_bytes_) {
      end_id_ = tier.index().end_id();
      // calloc() leaves the pages untouched, so that their cost is spread over the slices.
      path_bytes_.reset(static_cast<uint64_t*>(std::calloc(end_id_, sizeof(uint64_t))));
      if (!path_bytes_) throw std::bad_alloc();
      next_id_ = 1;
    }
    for (size_t steps = 0; steps < kStepsPerSlice && next_id_ < end_id_; ++steps, ++next_id_) {
      if (tier.is_hit(next_id_)) visit(tier, next_id_);
    }
    if (next_id_ < end_id_) return;
    path_bytes_.reset();
    ++tier_number_;
  }

  // A prefix ends at a block that none follows. One that is read also ends where its reads fall.
  void visit(const Tier& tier, EntryId id) {
    const Entry& entry = tier.entry(id);
    const bool is_leaf = entry.ref_count == tier.is_retained(id);
    if (is_leaf) consider(largest_, tier, id, 0);
    if (is_leaf && entry.read_level) consider(most_read_, tier, id, entry.read_level);
    const uint8_t parents_level = tier.entry(entry.parent).read_level;
    if (parents_level > entry.read_level && tier.is_hit(entry.parent)) {
      consider(most_read_, tier, entry.parent, parents_level);
    }
  }

  void consider(std::vector<Candidate>& rows, const Tier& tier, EntryId id, uint64_t level) {
    const Entry& entry = tier.entry(id);
    if (store_.namespaces().is_retired(entry.ns)) return;
    const Candidate candidate{{level, bytes_up_to(tier, id)}, &tier, id, entry.write_id};
    if (rows.size() == count_ && (rows.empty() || candidate.rank <= rows.back().rank)) return;
    // A block's copy on disk has its write id. That copy may end a longer prefix.
    const auto same = std::ranges::find(rows, entry.write_id, &Candidate::write_id);
    if (same != rows.end() && same->rank >= candidate.rank) return;
    if (same != rows.end()) rows.erase(same);
    keep_if_high(rows, candidate, [](const Candidate& row) { return row.rank; });
  }

  // It remembers the result for each block on the way, so the whole pass visits each only once.
  uint64_t bytes_up_to(const Tier& tier, EntryId id) {
    const auto known = [&](EntryId at) { return at < end_id_ ? path_bytes_[at] : 0; };
    chain_.clear();
    for (; id && !known(id); id = tier.entry(id).parent) chain_.push_back(id);
    uint64_t bytes = known(id);
    for (EntryId at : chain_ | std::views::reverse) {
      if (tier.entry(at).state == EntryState::kStored) bytes += tier.entry(at).size;
      if (at < end_id_) path_bytes_[at] = bytes;
    }
    return bytes;
  }

  std::vector<PrefixSummary> describe(const std::vector<Candidate>& candidates) const {
    std::vector<PrefixSummary> rows;
    for (const auto& [rank, tier, id, write_id] : candidates) {
      const Entry& entry = tier->entry(id);
      if (!tier->is_hit(id) || entry.write_id != write_id) continue;
      uint64_t blocks = 0;
      for (EntryId at = id; at; at = tier->entry(at).parent) blocks += tier->is_hit(at);
      const Tier& memory = store_.memory();
      const uint8_t level = memory.entry(memory.index().find(entry.ns, entry.key)).read_level;
      rows.push_back({store_.namespaces().id(entry.ns), entry.key, blocks, rank.second,
                      reads_at_level(std::max<uint8_t>(level, entry.read_level)),
                      store_.call_times().age_ms(entry.used_at), memory.is_hit(entry.ns, entry.key),
                      store_.disk().is_hit(entry.ns, entry.key), tier->label_of(id)});
    }
    return rows;
  }

  const TieredStore& store_;
  const size_t count_;

  bool has_counted_tags_ = false;
  std::pair<uint64_t, LabelId> next_tag_{};
  TagUsage current_;
  uint64_t tag_count_ = 0;
  std::vector<TagUsage> tags_;

  size_t tier_number_ = 0;
  EntryId next_id_ = 0, end_id_ = 0;
  std::unique_ptr<uint64_t[], decltype(&std::free)> path_bytes_{nullptr, &std::free};  // By id.
  std::vector<EntryId> chain_;
  std::vector<Candidate> largest_, most_read_;
};

}  // namespace kvpool
