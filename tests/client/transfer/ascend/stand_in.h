// What the three libraries of the stand-in for CANN, Ascend's runtime, share.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace ge {

// CANN's string. Mooncake's wheel inlines its destructor, so its one member has to be this.
class AscendString {
 public:
  AscendString(const char* text);
  bool operator<(const AscendString& other) const;
  const std::string& text() const { return *text_; }

 private:
  std::shared_ptr<std::string> text_;
};

}  // namespace ge

namespace stand_in {

constexpr uint64_t kNpuPageBytes = 2 << 20;

enum class Origin { kMallocHost, kDevice, kMappedHost };

// A range of memory that the runtime knows.
struct Allocation {
  Origin origin;
  int npu;
  uint64_t address;
  uint64_t size;
  uint64_t backing;  // Where the bytes are. It differs from `address` only for kMappedHost.
};

inline bool contains(uint64_t start, uint64_t size, uint64_t inner_start, uint64_t inner_size) {
  return inner_start >= start && inner_size <= size && inner_start - start <= size - inner_size;
}

// The calling thread's NPU, or -1 if it has no context.
int current_npu();

// The allocation that holds the whole range. Device memory reaches to the ends of its pages.
std::optional<Allocation> find_allocation(uint64_t address, uint64_t size);

// Appends the process's id and this line to the file that CANN_STAND_IN_LOG names.
void log(const std::string& line);

// Logs a broken rule, and makes it the thread's last error. Returns a code other than 0.
int refuse(const std::string& rule);

}  // namespace stand_in
