"""What became of one request's blocks."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm import envs

from kvpool_client._common.protocol.constants import MAX_REQUEST_ID_BYTES
from kvpool_client._common.protocol.messages import report_document
from kvpool_client._proto import kvpool_pb2 as pb

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
# A sample's index goes before the id, and a completion's prompt index after it.
_API_ID = re.compile(r"(?:\d+_)?(?:(cmpl-.*)-\d+|(.*))", re.DOTALL)


class Report:
    """A block hash is dumped once every cache group that offered it has it in the pool."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.loaded_tokens = 0
        self.finished = False
        self._open: Counter[bytes] = Counter()  # Offers not settled yet, in prefix order.
        self._failed: set[bytes] = set()
        self.open_offers = 0
        self._dumped_hex: list[str] | None = None
        # The response holds this very dictionary, so it sees what settles until it is sent.
        self.document: dict[str, Any] = {}

    def offer(self, hashes: list[bytes]) -> None:
        self._open.update(hashes)
        self.open_offers += len(hashes)
        self._dumped_hex = None

    def settle(self, stored: list[bytes], failed: list[bytes]) -> None:
        self._open.subtract(stored + failed)
        self._failed.update(failed)
        self.open_offers -= len(stored) + len(failed)
        self._dumped_hex = None

    def dumped(self) -> Iterable[bytes]:
        return (h for h, count in self._open.items() if not count and h not in self._failed)

    def dumped_hex(self) -> list[str]:
        """Cheap enough to ask for at every step."""
        if self._dumped_hex is None:
            self._dumped_hex = [h.hex() for h in self.dumped()]
        return self._dumped_hex

    def ids(self) -> tuple[str, str]:
        """The request's as the API client saw it, and this sequence's."""
        own_id = self.request_id.encode(errors="replace")[-MAX_REQUEST_ID_BYTES:]
        api_id = sequence_id = own_id.decode(errors="ignore")
        if not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
            api_id = _RANDOM_SUFFIX.sub("", api_id)
        match = _API_ID.fullmatch(api_id)
        assert match
        return match[1] or match[2], sequence_id

    def message(self) -> pb.DumpReport:
        """The state now, which also refreshes `document`."""
        request_id, sequence_id = self.ids()
        pending = [h for h, count in self._open.items() if count] if self.open_offers else []
        message = pb.DumpReport(
            request_id=request_id,
            sequence_id=sequence_id,
            finished=self.finished,
            loaded_tokens=self.loaded_tokens,
            dumped_blocks=b"".join(self.dumped()),
            hash_bytes=len(next(iter(self._open), b"?")),
            pending_blocks=len(pending),
            failed_blocks=len(self._failed.difference(pending)),
        )
        self.document.update(report_document([message]))
        return message
