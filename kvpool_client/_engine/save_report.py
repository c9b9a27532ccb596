"""The engine's copy of a request's dump report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._common.protocol.messages import report_document
from kvpool_client._common.protocol.policy import describe_unretained
from kvpool_client._engine.jobs import JobResult
from kvpool_client._engine.timing.timeline import RequestTimeline
from kvpool_client._proto import kvpool_pb2 as pb


class SaveReport:
    """Which of one request's blocks are pending, dumped or failed.

    A block hash is dumped once every cache group that saves it has it in the pool.
    """

    def __init__(self, request_id: str, api_id: str, sequence_id: str) -> None:
        """`request_id` is the engine's own. The master knows the request by the other two ids."""
        self.request_id = request_id
        self.api_id = api_id
        self.sequence_id = sequence_id
        self.policy: pb.Policy | None = None  # It goes with each of the request's saves.
        self.policy_error = ""
        self.unretained_blocks = 0
        self.adapter_salt = b""
        self.namespace_ids: dict[bytes, None] = {}  # Those in which it has saved.
        self.loaded_tokens = 0
        self.timeline = RequestTimeline()
        self.finished = False
        self.pending_blocks = 0  # Summed over the cache groups.
        # The response holds this very dictionary, so it sees updates until it is sent.
        self.document: dict[str, Any] = {}
        self._pending: Counter[BlockHash] = Counter()  # Every hash so far, in prefix order.
        self._failed: set[BlockHash] = set()
        self._dumped_hex: list[str] | None = None

    def add_pending(self, hashes: list[BlockHash]) -> None:
        self._pending.update(hashes)
        self.pending_blocks += len(hashes)
        self._dumped_hex = None

    def end_pending(self, stored: list[BlockHash], failed: list[BlockHash]) -> None:
        self._pending.subtract(stored + failed)
        self._failed.update(failed)
        self.pending_blocks -= len(stored) + len(failed)
        self._dumped_hex = None

    def time_save(self, submitted_s: float, results: Sequence[JobResult] = ()) -> None:
        """Adds a save that has just ended to the timeline."""
        now_s, has_failed = self.timeline.clock(), bool(self._failed)
        self.timeline.add("save", submitted_s, now_s, has_failed=has_failed, results=results)

    def dumped(self) -> Iterable[BlockHash]:
        return (h for h, count in self._pending.items() if not count and h not in self._failed)

    def dumped_hex(self) -> list[str]:
        """The dumped hashes as text. It is cached, so it is cheap to ask for at every step."""
        if self._dumped_hex is None:
            self._dumped_hex = [block_hash.hex() for block_hash in self.dumped()]
        return self._dumped_hex

    def message(self) -> pb.DumpReport:
        """The current state, for the master. This also updates `document`."""
        pending = [h for h, count in self._pending.items() if count] if self.pending_blocks else []
        message = pb.DumpReport(
            request_id=self.api_id,
            sequence_id=self.sequence_id,
            finished=self.finished,
            loaded_tokens=self.loaded_tokens,
            dumped_blocks=b"".join(self.dumped()),
            hash_bytes=len(next(iter(self._pending))) if self._pending else 1,
            pending_blocks=len(pending),
            failed_blocks=len(self._failed.difference(pending)),
        )
        if self.policy_error or self.unretained_blocks:
            message.policy_error = self.policy_error or describe_unretained(self.unretained_blocks)
        if self.finished:
            message.saved_namespace_ids.extend(self.namespace_ids)
            message.adapter_salt = self.adapter_salt
            if len(self.namespace_ids) > 1:
                message.partly_dumped_blocks = b"".join(self._failed)
        self.timeline.write_to(message.timeline)
        self.document.update(report_document([message]))
        return message

    def progress_message(self) -> pb.DumpReport:
        """A running request's load and timeline. It lists no blocks, and so is quick to make."""
        message = pb.DumpReport(
            request_id=self.api_id,
            sequence_id=self.sequence_id,
            loaded_tokens=self.loaded_tokens,
            hash_bytes=1,
            policy_error=self.policy_error,
        )
        self.timeline.write_to(message.timeline)
        return message
