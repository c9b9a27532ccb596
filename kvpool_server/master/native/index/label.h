// A label is what the requests that supplied a block asked for: its expiry, retention and tags.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kvpool {

// A tag is 8 bytes of its digest, and then its text. That of a cache salt has no text.
using Tag = std::string;
using TagDigest = uint64_t;

inline TagDigest digest_of(const Tag& tag) {
  TagDigest digest;
  std::memcpy(&digest, tag.data(), sizeof(digest));
  return digest;
}

// The tags of one request that supplied a block. A merged supplier stands for several requests, and
// has the tags that they all had.
struct Supplier {
  std::vector<Tag> tags;  // Sorted.
  bool is_merged = false;

  auto operator<=>(const Supplier&) const = default;

  bool has(TagDigest digest) const {
    return std::ranges::any_of(tags, [&](const Tag& tag) { return digest_of(tag) == digest; });
  }

  bool stands_for(const Supplier& other) const {
    return is_merged ? std::ranges::includes(other.tags, tags) : *this == other;
  }

  Supplier merged_with(const Supplier& other) const {
    Supplier merged{.tags = {}, .is_merged = true};
    std::ranges::set_intersection(tags, other.tags, std::back_inserter(merged.tags));
    return merged;
  }
};

// Times are in milliseconds since 1970. A default label is that of a request with no policy.
struct Label {
  static constexpr uint64_t kNever = UINT64_MAX;
  static constexpr size_t kMaxSuppliers = 32;
  static constexpr size_t kMaxEncodedBytes = 2560;  // Two suppliers with the longest tags fit.

  uint64_t expires_ms = kNever;
  uint64_t retained_until_ms = 0;  // 0: it is not retained.
  bool is_unsearchable = false;    // A client that sends no tags has supplied the block.
  std::vector<Supplier> suppliers = {Supplier{}};  // Sorted.

  bool operator==(const Label&) const = default;

  bool has_tag(TagDigest digest) const {
    return std::ranges::any_of(suppliers, [&](const Supplier& each) { return each.has(digest); });
  }

  // Each once.
  std::vector<Tag> tags() const {
    std::vector<Tag> all;
    for (const Supplier& each : suppliers)
      all.insert(all.end(), each.tags.begin(), each.tags.end());
    std::ranges::sort(all);
    all.erase(std::ranges::unique(all).begin(), all.end());
    return all;
  }

  // Adds the other's suppliers, and takes the later expiry. The retention stays as it is.
  void add(const Label& other) {
    expires_ms = std::max(expires_ms, other.expires_ms);
    is_unsearchable |= other.is_unsearchable;
    for (const Supplier& supplier : other.suppliers) add_supplier(supplier);
    while (suppliers.size() > 1 &&
           (suppliers.size() > kMaxSuppliers || encode().size() > kMaxEncodedBytes)) {
      merge_closest_suppliers();
    }
  }

  // docs/disk.md describes the encoding.
  std::string encode() const {
    std::string bytes(2 * sizeof(uint64_t), '\0');
    std::memcpy(bytes.data(), &expires_ms, sizeof(uint64_t));
    std::memcpy(bytes.data() + sizeof(uint64_t), &retained_until_ms, sizeof(uint64_t));
    bytes += char(suppliers.size() | is_unsearchable << 7);
    for (const Supplier& supplier : suppliers) {
      bytes += char(supplier.tags.size() | supplier.is_merged << 7);
      for (const Tag& tag : supplier.tags) (bytes += char(tag.size())) += tag;
    }
    return bytes;
  }

  // It ignores bytes after the label. Returns nothing if the label is malformed.
  static std::optional<Label> decode(std::string_view bytes) {
    if (bytes.size() <= 2 * sizeof(uint64_t)) return std::nullopt;
    Label label;
    std::memcpy(&label.expires_ms, bytes.data(), sizeof(uint64_t));
    std::memcpy(&label.retained_until_ms, bytes.data() + sizeof(uint64_t), sizeof(uint64_t));
    size_t at = 2 * sizeof(uint64_t);
    const auto next_byte = [&]() -> size_t {
      return at++ < bytes.size() ? uint8_t(bytes[at - 1]) : 0;
    };
    const size_t header = next_byte();
    label.is_unsearchable = header >> 7;
    label.suppliers.resize(header & 127);
    for (Supplier& supplier : label.suppliers) {
      const size_t count = next_byte();
      supplier.is_merged = count >> 7;
      while (supplier.tags.size() < (count & 127)) {
        const size_t size = next_byte();
        if (size < sizeof(TagDigest) || at + size > bytes.size()) return std::nullopt;
        supplier.tags.emplace_back(bytes.substr(at, size));
        at += size;
      }
      std::ranges::sort(supplier.tags);
    }
    const bool is_whole = at <= std::min(bytes.size(), kMaxEncodedBytes);
    if (!is_whole || label.suppliers.empty() || label.suppliers.size() > kMaxSuppliers) {
      return std::nullopt;
    }
    std::ranges::sort(label.suppliers);
    return label;
  }

 private:
  void add_supplier(const Supplier& added) {
    const auto stands_for_it = [&](const Supplier& each) { return each.stands_for(added); };
    if (std::ranges::any_of(suppliers, stands_for_it)) return;
    std::erase_if(suppliers, [&](const Supplier& each) { return added.stands_for(each); });
    suppliers.insert(std::ranges::lower_bound(suppliers, added), added);
  }

  // Merges the two with the most tags in common. So one customer's many chats become one supplier,
  // and the label of a prompt that everyone supplies soon stops changing.
  void merge_closest_suppliers() {
    Supplier closest = suppliers[0].merged_with(suppliers[1]);
    for (size_t i = 0; i < suppliers.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        Supplier merged = suppliers[i].merged_with(suppliers[j]);
        if (merged.tags.size() > closest.tags.size()) closest = std::move(merged);
      }
    }
    std::erase_if(suppliers, [&](const Supplier& each) { return closest.stands_for(each); });
    add_supplier(closest);
  }
};

}  // namespace kvpool
