// Runs random policies, purges, wipes and copies on the master's table, and audits it after each.
#include <cstdio>
#include <cstring>
#include <random>

#include "check.h"
#include "kvpool_server/master/native/observe/audit.h"
#include "kvpool_server/master/native/table.h"

using namespace kvpool;

constexpr uint32_t kBlockBytes = 4096;
std::mt19937_64 rng(1);

// A prefix of one of 30 prompts, which all have one head.
std::vector<Key> random_prompt() {
  std::vector<Key> keys(1 + rng() % 6);
  const uint64_t prompt = rng() % 30;
  for (uint64_t i = 0; i < keys.size(); ++i) {
    const uint64_t words[] = {i + 1, i ? prompt : 0};
    std::memcpy(keys[i].bytes, words, sizeof(words));
  }
  return keys;
}

Tag random_tag() { return Tag(sizeof(TagDigest), 'a' + rng() % 40); }

void put(Table& table, const NamespaceId& id, const std::vector<Key>& keys) {
  const std::vector<uint32_t> sizes(keys.size(), kBlockBytes);
  const BlockPolicy policy{{random_tag()}, rng() % 2 * (rng() % 9000), true};
  const TicketBatch batch = table.reserve(id, keys, sizes, {}, {}, 1000, {}, policy);
  std::vector<uint64_t> write_ids;
  for (const Ticket& ticket : batch.tickets) write_ids.push_back(ticket.write_id);
  if (rng() % 9)
    table.commit(id, keys, write_ids, std::vector<uint8_t>(keys.size(), rng() % 9 > 0));
}

void run(EvictionPolicy eviction) {
  Table table(1, eviction, /*copy_timeout_ms=*/10'000);
  table.set_defaults(0, 0, /*retain_share=*/0.3);
  table.set_namespace(NamespaceId{1}, 0, /*tenant=*/1);
  for (SegmentSlot slot : {0, 1, 2}) {
    table.add_segment(slot, 40 * kBlockBytes, /*is_disk=*/slot == 2, /*host=*/slot);
    table.enable_wipes(slot, /*wipes_expired=*/slot > 0);
  }
  size_t wipes = 0;
  for (uint64_t now_ms = 0; now_ms < 200'000; now_ms += rng() % 200) {
    table.advance(now_ms, now_ms);
    const NamespaceId id{uint8_t(rng() % 2)};
    const std::vector<Key> keys = random_prompt();
    const TagDigest tag = digest_of(random_tag());
    const SegmentSlot slot = rng() % 3;
    // clang-format off
    switch (rng() % 16) {
      case 0: table.retain(id, keys, 1 + rng() % 20'000, rng() % 2); break;
      case 1: table.release(id, keys, 0); break;
      case 2: table.retain_tag(tag, rng() % 2 * 5000); break;
      case 3: table.purge_tag(tag, rng() % 2 ? FreeMode::kWipe : FreeMode::kPlain); break;
      case 4: table.purge_keys(id, Keys(keys).last(1), FreeMode::kPlain); break;
      case 5: table.set_tenant(1, rng() % 40 * kBlockBytes, rng() % 40 * kBlockBytes, 0); break;
      case 6: table.prefetch_tag(tag, {1}); break;
      case 7: if (!table.is_wiping(slot)) table.wipe_free_space(slot); break;
      case 8: table.locate(id, keys, {}); break;
      default: put(table, id, keys);
    }
    // clang-format on
    table.sweep();
    for (const CopyOrder& order : table.plan_copies()) {
      table.finish_copy(order.number, order.target, rng() % 9 > 0);
    }
    for (const WipeOrder& order : table.plan_wipes()) {
      table.finish_wipe(order.slot, rng() % 9 > 0);
      ++wipes;
    }
    audit(table);
  }
  CHECK(wipes > 100 && table.totals().expired_blocks > 20 && table.totals().evicted_blocks > 20);
}

int main() {
  run(EvictionPolicy::kLru);
  run(EvictionPolicy::kAdaptive);
  std::puts("passed");
}
