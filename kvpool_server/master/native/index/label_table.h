// Numbers the labels that are in use, so that an entry stores only a number, and finds their
// blocks.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <set>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "kvpool_server/master/native/index/index.h"
#include "kvpool_server/master/native/index/label.h"

namespace kvpool {

// Most blocks have one of these two labels. They always exist, and have no list of their blocks.
constexpr LabelId kPlainLabel = 0;
constexpr LabelId kUnsearchableLabel = 1;

inline bool has_policy(LabelId id) { return id > kUnsearchableLabel; }

// The blocks of one tier that have one label.
struct LabelHolders {
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  std::vector<EntryId> ids;  // It may also have entries that have lost the label, and repeats.
};

// The labels of both tiers. A label that no block has lasts until the next collect().
class LabelTable {
 public:
  // Labels, ordered by a time or by the digest of a tag.
  using Order = std::set<std::pair<uint64_t, LabelId>>;

  LabelTable() {
    intern(Label{});
    intern(Label{.is_unsearchable = true});
    unheld_.clear();
  }

  // The clock of expiry and retention. When the wall clock is set back, this one runs on from where
  // it was. So what has expired stays so, and nothing outlives its time.
  uint64_t now_ms() const { return now_ms_; }
  void advance(uint64_t steady_ms, uint64_t wall_ms) {
    offset_ms_ = std::max(offset_ms_, int64_t(wall_ms - steady_ms));
    now_ms_ = steady_ms + offset_ms_;
  }

  const Label& operator[](LabelId id) const { return rows_[id].label; }
  const std::string& encoded(LabelId id) const { return rows_[id].encoded; }
  bool is_expired(LabelId id) const { return has_policy(id) && expires_ms_[id] <= now_ms_; }
  bool is_retained(LabelId id) const { return has_policy(id) && (*this)[id].retained_until_ms; }
  const LabelHolders& holders(LabelId id, bool is_disk) const { return rows_[id].holders[is_disk]; }
  size_t size() const { return ids_.size() - 2; }  // Less the two that always exist.

  const Order& by_tag() const { return by_tag_; }
  const Order& by_expiry() const { return by_expiry_; }
  const Order& by_retention() const { return by_retention_; }

  // Changes whenever a number may have come to mean another label.
  uint64_t generation() const { return generation_; }

  LabelId intern(const Label& label) {
    if (!rows_.empty() && label == rows_[kPlainLabel].label) return kPlainLabel;
    std::string bytes = label.encode();
    if (const auto found = ids_.find(bytes); found != ids_.end()) return found->second;
    if (free_ids_.empty()) {
      if (rows_.size() == kMaxLabels) throw std::length_error("the pool has too many labels");
      free_ids_.push_back(rows_.size());
      rows_.emplace_back();
      expires_ms_.emplace_back();
    }
    const LabelId id = free_ids_.back();
    free_ids_.pop_back();
    rows_[id] = {label, std::move(bytes), {}};
    expires_ms_[id] = label.expires_ms;
    ids_[rows_[id].encoded] = id;
    for_each_order(label, [&](Order& order, uint64_t value) { order.emplace(value, id); });
    unheld_.push_back(id);
    return id;
  }

  // Call it once the entry has the label.
  void add_holder(const Index& index, EntryId entry, bool is_disk, uint64_t bytes) {
    const LabelId id = index[entry].label;
    LabelHolders& holders = rows_[id].holders[is_disk];
    ++holders.blocks;
    holders.bytes += bytes;
    holders.ids.push_back(entry);
    if (holders.ids.size() <= 2 * holders.blocks + 16) return;
    std::erase_if(holders.ids, [&](EntryId each) { return index[each].label != id; });
    std::ranges::sort(holders.ids);
    holders.ids.erase(std::ranges::unique(holders.ids).begin(), holders.ids.end());
  }

  void remove_holder(LabelId id, bool is_disk, uint64_t bytes) {
    LabelHolders& holders = rows_[id].holders[is_disk];
    --holders.blocks;
    holders.bytes -= bytes;
    if (holders.blocks) return;
    holders.ids = std::vector<EntryId>();
    unheld_.push_back(id);
  }

  // Removes the labels that no block has. Call it only where no caller holds a label's number.
  void collect() {
    for (LabelId id : unheld_) {
      Row& row = rows_[id];
      if (row.encoded.empty() || row.holders[0].blocks || row.holders[1].blocks) continue;
      for_each_order(row.label, [&](Order& order, uint64_t value) { order.erase({value, id}); });
      ids_.erase(row.encoded);
      row = {};
      free_ids_.push_back(id);
      ++generation_;
    }
    unheld_.clear();
  }

 private:
  struct Row {
    Label label;
    std::string encoded;                  // Empty if the number is free.
    std::array<LabelHolders, 2> holders;  // In memory, then on disk.
  };

  // Calls `visit(order, value)` for each place that the label has in an order.
  void for_each_order(const Label& label, auto visit) {
    if (label.expires_ms != Label::kNever) visit(by_expiry_, label.expires_ms);
    if (label.retained_until_ms) visit(by_retention_, label.retained_until_ms);
    for (const Tag& tag : label.tags()) visit(by_tag_, digest_of(tag));
  }

  std::deque<Row> rows_;
  std::vector<uint64_t> expires_ms_;  // Apart from the rows, since every lookup reads it.
  std::unordered_map<std::string_view, LabelId> ids_;
  std::vector<LabelId> free_ids_;
  std::vector<LabelId> unheld_;
  Order by_tag_, by_expiry_, by_retention_;
  uint64_t now_ms_ = 0;
  int64_t offset_ms_ = INT64_MIN;
  uint64_t generation_ = 0;
};

// One change to the labels of many blocks. Neighbours mostly have one label, so it remembers the
// last.
class LabelChange {
 public:
  LabelChange(LabelTable& labels, std::function<void(Label&)> change)
      : labels_(&labels), change_(std::move(change)) {}

  // The result must have a supplier.
  LabelId operator()(LabelId id) {
    if (id != last_id_ || generation_ != labels_->generation()) {
      Label label = (*labels_)[id];
      change_(label);
      result_ = labels_->intern(label);
      last_id_ = id;
      generation_ = labels_->generation();
    }
    return result_;
  }

 private:
  LabelTable* labels_;
  std::function<void(Label&)> change_;
  LabelId last_id_ = kMaxLabels;
  LabelId result_ = kPlainLabel;
  uint64_t generation_ = 0;
};

}  // namespace kvpool
