// The agent's end of a node's data protocols. kvpool_client/_common/protocol/wire.py describes
// them.
#pragma once

#include <sys/stat.h>

#include "connection.h"

namespace kvpool {

// The number of zeros that follow a message of this size.
inline size_t padding(uint64_t size) { return -size % wire::kAlignmentBytes; }

// Sends a request to read or write ranges of a segment.
inline Async<> send_request(Connection& connection, uint64_t segment_id, bool is_put,
                            std::vector<Extent> ranges) {
  wire::RequestHeader header;
  header.operation = is_put ? wire::kWrite : wire::kRead;
  header.range_count = ranges.size();
  header.segment_id = segment_id;
  // The header is as large as a range, so one array holds it, the ranges and the padding.
  ranges.insert(ranges.begin(), std::bit_cast<Extent>(header));
  ranges.resize(ranges.size() + padding(sizeof(Extent) * ranges.size()) / sizeof(Extent));
  co_await connection.send(ranges.data(), sizeof(Extent) * ranges.size());
}

// The same for a task. Its ranges are every part's bytes, then every part's checksum.
inline Async<> send_request(Connection& connection, uint64_t segment_id, Task task) {
  std::vector<Extent> ranges = task.transfer.payload_ranges(task.slices);
  for (Extent range : task.transfer.checksum_ranges(task.slices))
    append(ranges, range.offset, range.size);
  return send_request(connection, segment_id, task.transfer.is_put, std::move(ranges));
}

inline Async<> receive_acceptance(Connection& connection) {
  char answer[wire::kAlignmentBytes] = {};
  co_await connection.receive(answer, sizeof answer);
  if (answer[0] != wire::kAccepted)
    throw NodeError("it does not hold the segment that the master named");
}

// Receives what a node sends first on its Unix socket, and maps the memory that comes with it.
inline Async<std::shared_ptr<HostMemory>> receive_handshake(Connection& connection,
                                                            uint64_t segment_id) {
  wire::SegmentHandshake handshake;
  const std::unique_ptr<Descriptor> file =
      co_await connection.receive_with_descriptor(&handshake, sizeof handshake);
  struct stat status{};
  fstat(file->fd, &status);
  if (handshake.segment_id != segment_id || !handshake.file_bytes ||
      handshake.file_bytes != uint64_t(status.st_size))
    throw NodeError("its socket did not send the segment that the master named");
  co_return HostMemory::map(file->fd, handshake.file_bytes);
}

}  // namespace kvpool
