// The agent's end of a node's data protocols. kvpool_client/_common/protocol/wire.py defines them.
#pragma once

#include <sys/stat.h>

#include "connection.h"

namespace kvpool {

inline size_t padding(uint64_t size) { return -size % 64; }

// The ranges are every part's bytes, then every part's checksum.
inline Async<> send_request(Connection& connection, uint64_t segment_id, bool is_put,
                            std::vector<Extent> ranges) {
  struct Header {
    char magic[3] = {'K', 'V', '1'};
    char operation;
    uint32_t range_count;
    uint64_t segment_id;
  };
  static_assert(sizeof(Header) == sizeof(Extent));
  Header header;
  header.operation = is_put ? 'W' : 'R';
  header.range_count = ranges.size();
  header.segment_id = segment_id;
  ranges.insert(ranges.begin(), std::bit_cast<Extent>(header));
  ranges.resize(ranges.size() + padding(sizeof(Extent) * ranges.size()) / sizeof(Extent));
  co_await connection.send(ranges.data(), sizeof(Extent) * ranges.size());
}

inline Async<> send_request(Connection& connection, uint64_t segment_id, Task task) {
  std::vector<Extent> ranges = task.transfer.payload_ranges(task.slices);
  for (Extent range : task.transfer.checksum_ranges(task.slices))
    append(ranges, range.offset, range.size);
  return send_request(connection, segment_id, task.transfer.is_put, std::move(ranges));
}

inline Async<> receive_acceptance(Connection& connection) {
  char answer[64] = {};
  co_await connection.receive(answer, sizeof answer);
  if (answer[0] != 'Y') throw NodeError("it does not hold the segment that the master named");
}

// Receives what a node sends first on its Unix socket, and maps the memory that comes with it.
inline Async<std::shared_ptr<HostMemory>> receive_offer(Connection& connection,
                                                        uint64_t segment_id) {
  struct {
    uint64_t segment_id = 0, size = 0;
  } offer;
  const std::unique_ptr<Descriptor> file =
      co_await connection.receive_with_descriptor(&offer, sizeof offer);
  struct stat status{};
  fstat(file->fd, &status);
  if (offer.segment_id != segment_id || !offer.size || offer.size != uint64_t(status.st_size))
    throw NodeError("its socket did not offer the segment that the master named");
  co_return HostMemory::map(file->fd, offer.size);
}

}  // namespace kvpool
