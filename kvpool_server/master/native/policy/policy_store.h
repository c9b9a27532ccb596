// Carries out policies on stored blocks: expiry, retention, quotas, prefetches and purges by tag.
#pragma once

#include <memory>
#include <optional>
#include <unordered_set>

#include "kvpool_server/master/native/policy/label_jobs.h"
#include "kvpool_server/master/native/tier/retention.h"
#include "kvpool_server/master/native/tier/tiered_store.h"

namespace kvpool {

// How many of some keys an operation has dealt with.
struct KeyCounts {
  uint64_t done = 0;
  uint64_t refused = 0;
};

enum class OtherSuppliers : uint8_t { kNone, kSome, kUnknown };

// A TieredStore whose blocks expire, can be retained, and can be found by their tags.
class PolicyStore : public TieredStore {
 public:
  using TieredStore::TieredStore;

  bool has_work() const { return TieredStore::has_work() || jobs_.has_work() || is_trim_due_; }

  // Does one slice of each kind of work.
  void sweep() {
    TieredStore::sweep();
    jobs_.run_slice();
    if (is_trim_due_) is_trim_due_ = trim_to_quotas() || is_sweeping();
    mutable_labels().collect();
  }

  bool has_job_ended(uint64_t number) const { return jobs_.has_ended(number); }
  std::vector<LabelJobs::Result> take_job_results() { return jobs_.take_results(); }

  // Each figure may be 0, for none. A tenant that is over its new quota is evicted down to it.
  void set_tenant(TenantNumber tenant, uint64_t memory_bytes, uint64_t disk_bytes,
                  uint64_t ttl_ms) {
    mutable_rules().set_tenant(tenant, memory_bytes, disk_bytes, ttl_ms);
    begin_sweep();
    next_limit_check_ms_ = 0;
  }

  // Operations on keys.

  // Releases the keys whose retention ends within `within_ms`, or all of them if that is 0. Returns
  // how many it released.
  uint64_t release(const NamespaceId& id, Keys keys, uint64_t within_ms) {
    const NamespaceNumber ns = namespaces().find(id);
    const uint64_t latest_ms = within_ms ? labels().now_ms() + within_ms : UINT64_MAX;
    Retentions retentions(*this);
    const auto release_in = [&](const Tier& tier, EntryId at) {
      return tier.label_of(at).retained_until_ms <= latest_ms && retentions.of(tier).release(at);
    };
    uint64_t count = 0;
    for (const Key& key : keys | std::views::reverse) {
      const Twins twins = twins_of(ns, key);
      count += release_in(memory(), twins.in_memory) | release_in(disk(), twins.on_disk);
    }
    return count;
  }

  // Retains the leading keys, or with `may_skip` all that the pool has.
  KeyCounts retain(const NamespaceId& id, Keys keys, uint64_t duration_ms, bool may_skip) {
    const NamespaceNumber ns = namespaces().find(id);
    Retentions retentions(*this);
    KeyCounts counts;
    const uint64_t until_ms = retention_end_ms(duration_ms);
    for (const Key& key : keys) {
      const Twins twins = twins_of(ns, key);
      if (!twins.in_memory && !twins.on_disk) {
        if (may_skip) continue;
        break;
      }
      const bool is_retained = !counts.refused && retain_twins(retentions, twins, until_ms);
      ++(is_retained ? counts.done : counts.refused);
    }
    return counts;
  }

  // Requests a copy, in the memory of the caller's host, of each block that is elsewhere. Returns
  // how many of the keys the pool has.
  uint64_t prefetch(const NamespaceId& id, Keys keys, SegmentSlots local) {
    const NamespaceNumber ns = namespaces().find(id);
    return std::ranges::count_if(
        keys, [&](const Key& key) { return prefetch_twins(twins_of(ns, key), local); });
  }

  // Takes one supplier from each block, if `is_first_try`. Says who is left for each key.
  std::vector<OtherSuppliers> withdraw_supplier(const NamespaceId& id, Keys keys,
                                                bool is_first_try) {
    const NamespaceNumber ns = namespaces().find(id);
    std::vector<OtherSuppliers> others(keys.size());
    for (Tier* tier : {&mutable_memory(), &mutable_disk()}) {
      const std::vector<EntryId> ids = tier->index().find_all(ns, keys);
      for (size_t i = 0; i < keys.size(); ++i) {
        if (!tier->entry(ids[i]).is_writing_or_stored()) continue;
        if (is_first_try) tier->uncount_supplier(ids[i]);
        const uint8_t count = tier->entry(ids[i]).supplier_count;
        if (count == kUnknownSuppliers && others[i] == OtherSuppliers::kNone) {
          others[i] = OtherSuppliers::kUnknown;
        } else if (count && count != kUnknownSuppliers) {
          others[i] = OtherSuppliers::kSome;
        }
      }
    }
    return others;
  }

  // Operations on a tag. Each returns the number of its job.

  // Removes the suppliers that have the tag, and the blocks that have no other.
  uint64_t purge_tag(TagDigest digest, FreeMode mode) {
    LabelChange strip(mutable_labels(), [digest](Label& label) {
      std::erase_if(label.suppliers, [&](const Supplier& each) { return each.has(digest); });
    });
    const auto visit = [=, this](Tier& tier, EntryId id, JobCounts& counts) mutable {
      if (!tier.label_of(id).has_tag(digest)) return;
      const NamespaceNumber ns = tier.entry(id).ns;
      const Key key = tier.entry(id).key;
      count_spared_ancestors(tier, id, digest, counts);
      bool is_spared = false;
      for (Tier* each : {&mutable_memory(), &mutable_disk()}) {
        is_spared |= !purge_twin(*each, each->index().find(ns, key), digest, strip, mode);
      }
      if (is_spared) {
        counts.spared.insert(mix(ns, key));
      } else {
        ++counts.done_blocks;
        tombstones().add(namespaces().id(ns), key, MissReason::kPurged);
      }
    };
    return jobs_.add({&labels().by_tag(), digest, digest, visit, true, true});
  }

  // 0 ms releases the blocks.
  uint64_t retain_tag(TagDigest digest, uint64_t duration_ms) {
    const auto retentions = std::make_shared<Retentions>(*this);
    if (!duration_ms) {
      const auto visit = [=, this](Tier& tier, EntryId id, JobCounts& counts) {
        const auto has_tag = [&](EntryId at) { return tier.label_of(at).has_tag(digest); };
        for (; has_tag(id) && retentions->of(tier).release(id); id = tier.entry(id).parent) {
          counts.done_blocks += is_first_twin(tier, id);
        }
      };
      return jobs_.add({&labels().by_tag(), digest, digest, visit, false, true});
    }
    const uint64_t until_ms = retention_end_ms(duration_ms);
    return add_tag_job(digest, [=, this](Twins twins, JobCounts& counts) {
      ++(retain_twins(*retentions, twins, until_ms) ? counts.done_blocks : counts.refused_blocks);
    });
  }

  uint64_t prefetch_tag(TagDigest digest, std::vector<SegmentSlot> local) {
    return add_tag_job(digest, [=, this](Twins twins, JobCounts& counts) {
      counts.done_blocks += prefetch_twins(twins, local);
    });
  }

 protected:
  // Starts the work that has become due. Call it whenever the clock has moved.
  void check_deadlines() {
    const uint64_t wall_ms = labels().now_ms();
    const auto is_due = [&](const LabelTable::Order& order) {
      return !order.empty() && order.begin()->first <= wall_ms;
    };
    if (!jobs_.has_ended(last_upkeep_job_)) return;
    if (is_due(labels().by_expiry())) remove_expired(wall_ms);
    if (is_due(labels().by_retention())) end_retentions(wall_ms);
    if (now_ms() >= next_limit_check_ms_) check_limits();
  }

 private:
  static constexpr uint64_t kLimitCheckMs = 250;
  // A pool whose segments have just changed may be about to grow again, as after a restart.
  static constexpr uint64_t kSettleMs = 10'000;
  static constexpr size_t kTrimsPerSlice = 1024;
  static constexpr size_t kMendsPerCheck = 1 << 14;

  // A block's entry in each tier, or kNoEntry where it has none that is alive.
  struct Twins {
    EntryId in_memory, on_disk;
  };

  struct Retentions {
    explicit Retentions(PolicyStore& store)
        : Retentions(store, store.live_memory_bytes(), store.disk().segments().live_bytes()) {}
    Retentions(PolicyStore& store, uint64_t memory_bytes, uint64_t disk_bytes)
        : memory(store.mutable_memory(), store.retain_share(), memory_bytes),
          disk(store.mutable_disk(), store.retain_share(), disk_bytes) {}

    Retention& of(const Tier& tier) { return tier.is_disk() ? disk : memory; }

    Retention memory, disk;
  };

  Twins twins_of(NamespaceNumber ns, const Key& key) const {
    const auto alive_in = [&](const Tier& tier) {
      const EntryId id = tier.index().find(ns, key);
      return tier.is_alive(id) ? id : kNoEntry;
    };
    return {alive_in(memory()), alive_in(disk())};
  }

  // False for the copy on disk of a block that is in memory too.
  bool is_first_twin(const Tier& tier, EntryId id) const {
    return !tier.is_disk() || !twins_of(tier.entry(id).ns, tier.entry(id).key).in_memory;
  }

  uint64_t retention_end_ms(uint64_t duration_ms) const {
    return (labels().now_ms() + duration_ms) | NamespaceRules::rounding_mask(duration_ms);
  }

  // A block that is in memory counts as retained only if it is retained there.
  static bool retain_twins(Retentions& retentions, Twins twins, uint64_t until_ms) {
    if (twins.in_memory && !retentions.memory.retain(twins.in_memory, until_ms)) return false;
    const bool is_retained_on_disk =
        twins.on_disk && retentions.disk.retain(twins.on_disk, until_ms);
    return twins.in_memory || is_retained_on_disk;
  }

  bool prefetch_twins(Twins twins, SegmentSlots local) {
    const std::optional<SegmentSlot> reader = memory().segments().best_of(local);
    const bool is_in_memory = memory().is_hit(twins.in_memory);
    Tier& tier = is_in_memory ? mutable_memory() : mutable_disk();
    const EntryId id = is_in_memory ? twins.in_memory : twins.on_disk;
    if (!tier.is_hit(id)) return false;
    tier.touch(id);
    const std::vector<EntryId> places = tier.places(id);
    const auto is_up = [&](EntryId place) { return tier.segment_of(place).is_up; };
    const auto is_local = [&](EntryId at) {
      return std::ranges::count(local, tier.entry(at).slot);
    };
    if (is_in_memory && (!reader || std::ranges::any_of(places, is_local))) return true;
    const SegmentSlot source = tier.entry(*std::ranges::find_if(places, is_up)).slot;
    const CopyPurpose purpose = is_in_memory ? CopyPurpose::kSpread : CopyPurpose::kRestore;
    mutable_copy_planner().request(purpose, tier, id, source, reader);
    return true;
  }

  // The job visits each block that has the tag once, although a visit may change its label.
  uint64_t add_tag_job(TagDigest digest, std::function<void(Twins, JobCounts&)> visit_block) {
    const auto seen = std::make_shared<std::unordered_set<uint64_t>>();
    const auto visit = [=, this](Tier& tier, EntryId id, JobCounts& counts) {
      const Entry& entry = tier.entry(id);
      if (!tier.is_alive(id) || !tier.label_of(id).has_tag(digest)) return;
      const bool is_new = seen->insert(mix(entry.ns, entry.key)).second;
      if (is_new) visit_block(twins_of(entry.ns, entry.key), counts);
    };
    return jobs_.add({&labels().by_tag(), digest, digest, visit, false, true});
  }

  // Returns whether the tier is now without the block.
  static bool purge_twin(Tier& tier, EntryId id, TagDigest digest, LabelChange& strip,
                         FreeMode mode) {
    if (!tier.entry(id).is_writing_or_stored()) return true;
    const auto has_tag = [&](const Supplier& supplier) { return supplier.has(digest); };
    if (std::ranges::all_of(tier.label_of(id).suppliers, has_tag)) {
      tier.discard(id, mode);
      return true;
    }
    tier.relabel(id, strip(tier.entry(id).label));
    return false;
  }

  // The label of a block that very many requests supplied no longer has their tags. But whoever
  // supplied a block also supplied those before it.
  static void count_spared_ancestors(const Tier& tier, EntryId id, TagDigest digest,
                                     JobCounts& counts) {
    for (id = tier.entry(id).parent; tier.is_alive(id); id = tier.entry(id).parent) {
      if (tier.label_of(id).has_tag(digest)) return;
      if (!counts.spared.insert(mix(tier.entry(id).ns, tier.entry(id).key)).second) return;
    }
  }

  void remove_expired(uint64_t wall_ms) {
    const auto visit = [this](Tier& tier, EntryId id, JobCounts&) {
      if (!labels().is_expired(tier.entry(id).label)) return;
      // A block that is in both tiers counts when its second copy goes.
      const Tier& other = tier.is_disk() ? memory() : disk();
      const EntryId twin = other.index().find(tier.entry(id).ns, tier.entry(id).key);
      mutable_totals().expired_blocks += !other.entry(twin).is_writing_or_stored();
      tier.discard(id);
    };
    last_upkeep_job_ = jobs_.add({&labels().by_expiry(), 0, wall_ms, visit, true});
  }

  void end_retentions(uint64_t wall_ms) {
    const auto retentions = std::make_shared<Retentions>(*this);
    const auto visit = [=](Tier& tier, EntryId id, JobCounts&) {
      const bool is_due = tier.is_retained(id) && tier.label_of(id).retained_until_ms <= wall_ms;
      if (is_due) retentions->of(tier).end(id);
    };
    last_upkeep_job_ = jobs_.add({&labels().by_retention(), 0, wall_ms, visit, true});
  }

  // A limit can be exceeded once it is lowered, or once segments have come or gone.
  void check_limits() {
    next_limit_check_ms_ = now_ms() + kLimitCheckMs;
    for (Tier* tier : {&mutable_memory(), &mutable_disk()}) {
      for (const Account& tenant : tier->caps().tenants()) is_trim_due_ |= !tenant.has_room_for(0);
    }
    if (labels().by_retention().empty()) return;
    mend_breaks(mutable_memory());
    mend_breaks(mutable_disk());
    const bool is_settled = now_ms() >= segments_changed_ms() + kSettleMs;
    const auto capacity = [&](const Tier& tier) {
      return is_settled ? tier.segments().registered_bytes() : UINT64_MAX;
    };
    const auto retentions =
        std::make_shared<Retentions>(*this, capacity(memory()), capacity(disk()));
    const auto is_over = [=](const Tier& tier, NamespaceNumber ns) {
      return !retentions->of(tier).has_room(ns, 0);
    };
    const auto has_excess = [&](const auto& item) {
      return is_over(memory(), item.second) || is_over(disk(), item.second);
    };
    if (std::ranges::none_of(namespaces().numbers(), has_excess)) return;
    // What follows a break goes first. Then what ends soonest, each prefix from its tail.
    for (const bool is_any : {false, true}) {
      const auto visit = [=](Tier& tier, EntryId id, JobCounts&) {
        Retention& retention = retentions->of(tier);
        const NamespaceNumber ns = tier.entry(id).ns;
        if (tier.has_retained_child(id) || !is_over(tier, ns)) return;
        if (!is_any && !retention.follows_break(id)) return;
        while (is_over(tier, ns) && retention.release(id)) id = tier.entry(id).parent;
      };
      last_upkeep_job_ = jobs_.add({&labels().by_retention(), 0, UINT64_MAX, visit});
    }
  }

  // Does a bounded amount of work, from where the last call stopped.
  void mend_breaks(Tier& tier) {
    Retentions retentions(*this);
    const std::set<EntryId>& breaks = tier.retained_children().breaks();
    EntryId& last = last_breaks_[tier.is_disk()];
    for (size_t visited = 0; visited < kMendsPerCheck;) {
      const auto next = breaks.upper_bound(last);
      last = next == breaks.end() ? kNoEntry : *next;
      if (!last) return;
      visited += retentions.of(tier).mend(last);
    }
  }

  // Evicts from the tenants that are over their quotas. Returns whether it may have more to evict.
  bool trim_to_quotas() {
    size_t count = 0;
    for (Tier* tier : {&mutable_memory(), &mutable_disk()}) {
      for (Account& tenant : tier->caps().tenants()) {
        while (!tenant.has_room_for(0) && count < kTrimsPerSlice) {
          const EntryId victim = tier->caps().victim(tenant);
          if (!victim) break;
          tier->caps().count_eviction(tier->entry(victim).ns);
          mutable_totals().evicted_blocks += !tier->is_disk();
          tier->discard(victim);
          ++count;
        }
      }
    }
    return count == kTrimsPerSlice;
  }

  LabelJobs jobs_{mutable_memory(), mutable_disk()};
  uint64_t last_upkeep_job_ = 0;
  uint64_t next_limit_check_ms_ = 0;
  bool is_trim_due_ = false;
  std::array<EntryId, 2> last_breaks_{};  // That mend_breaks() visited in memory, and on disk.
};

}  // namespace kvpool
