"""What the master still knows of the purges that have left the record.

A segment that was away for long may have missed some. It must lose their blocks, and should lose no
others. So two things are kept:

- The digests of the purged keys and tags, while a segment is away. Only this master has them.
- A summary of which namespaces were purged when, which every segment keeps for the next master.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.validation import MAX_SUMMARY_NAMESPACES

_MAX_DIGESTS = 1 << 21
_DIGESTS_PER_PURGE = 24  # A purge itself takes as much memory as this many.
_Digests = npt.NDArray[np.uint64]
# Odd numbers with no pattern, one for each word of a namespace id and a key.
_FACTORS = np.random.SFC64(1).random_raw(6) | np.uint64(1)


class _OldPurge(NamedTuple):
    """One purge of a tag, of some keys, or else of a whole namespace."""

    number: int
    namespace_id: bytes
    tag_digest: bytes
    key_digests: bytes

    @property
    def size(self) -> int:
        return _DIGESTS_PER_PURGE + len(self.key_digests) // 8


@dataclass
class MissedPurges:
    """What a segment must lose for the old purges that it missed."""

    is_everything: bool = False
    namespace_ids: list[bytes] = field(default_factory=list)
    keys: _Digests = field(default_factory=lambda: np.empty(0, np.uint64))  # Sorted.
    tags: _Digests = field(default_factory=lambda: np.empty(0, np.uint64))  # Sorted.
    has_any_tag: bool = False
    excess: str | None = None  # For the log: what it loses that may not have been purged.

    def covers(self, records: npt.NDArray[np.void]) -> npt.NDArray[np.bool_]:
        covered = np.full(len(records), self.is_everything)
        if self.namespace_ids:
            ids = np.frombuffer(b"".join(self.namespace_ids), records.dtype["namespace_id"])
            covered |= np.isin(records["namespace_id"], ids)
        if len(self.keys) and len(records):
            words = records.view(np.uint64).reshape(len(records), -1)
            digests = _digests_of(words[:, :2], words[:, 2:6])
            covered |= self.keys.take(self.keys.searchsorted(digests), mode="clip") == digests
        return covered


class OldPurges:
    """The purges up to the number `forgotten_to`."""

    def __init__(self, is_any_segment_away: Callable[[], bool]) -> None:
        self._is_any_segment_away = is_any_segment_away
        self.forgotten_to = 0
        self._details: deque[_OldPurge] = deque()
        self._details_size = 0
        self._detailed_after = 0  # Every old purge with a higher number is in `_details`.
        # The summary. kvpool.proto describes its parts.
        self._summarised_to = self._unknown_to = self._tags_to = self._wiped_to = 0
        self._namespaces: dict[bytes, int] = {}
        self._missed: tuple[int, MissedPurges] | None = None  # The last result of missed_after().

    def summary(self) -> pb.PurgeSummary:
        return pb.PurgeSummary(
            summarised_to=self._summarised_to,
            unknown_to=self._unknown_to,
            tags_to=self._tags_to,
            wiped_to=self._wiped_to,
            namespaces=[
                pb.PurgeRecord(number=number, namespace_id=id_)
                for id_, number in self._namespaces.items()
            ],
        )

    def merge(self, purges: pb.Purges) -> None:
        summary = purges.summary
        self._missed = None
        if purges.forgotten_to > self.forgotten_to:
            self.forgotten_to = purges.forgotten_to
            self._forget_details()
        self._summarised_to = max(self._summarised_to, summary.summarised_to)
        self._unknown_to = max(self._unknown_to, summary.unknown_to)
        self._tags_to = max(self._tags_to, summary.tags_to)
        self._wiped_to = max(self._wiped_to, summary.wiped_to)
        for record in summary.namespaces:
            self._add_namespace(record)

    def add(self, record: pb.PurgeRecord) -> None:
        """Takes a purge that leaves the record."""
        self._missed = None
        if record.wipe:
            self._wiped_to = max(self._wiped_to, record.number)
        if record.tag_digest:
            self._tags_to = max(self._tags_to, record.number)
        else:
            self._add_namespace(record)
        if record.number <= self.forgotten_to:
            return
        self._unknown_to = self._last_unknown()
        self.forgotten_to = self._summarised_to = record.number
        if self._is_any_segment_away():
            self._add_details(record)
        else:
            self._forget_details()

    def has_wipe_after(self, number: int) -> bool:
        return max(self._wiped_to, self._last_unknown()) > number

    def missed_after(self, number: int) -> MissedPurges:
        """For a segment whose last recorded purge has this number."""
        if number >= self.forgotten_to:
            return MissedPurges()
        if not self._missed or self._missed[0] != number:
            is_detailed = number >= self._detailed_after
            self._missed = (
                number,
                (self._from_details if is_detailed else self._from_summary)(number),
            )
        return self._missed[1]

    def _last_unknown(self) -> int:
        """A master or a node from before summaries may have forgotten purges and kept none."""
        return self.forgotten_to if self.forgotten_to > self._summarised_to else self._unknown_to

    def _from_details(self, number: int) -> MissedPurges:
        missed = [purge for purge in self._details if purge.number > number]
        whole = {p.namespace_id for p in missed if not (p.tag_digest or p.key_digests)}
        keys = np.frombuffer(b"".join(purge.key_digests for purge in missed), np.uint64)
        tags = np.frombuffer(b"".join(purge.tag_digest for purge in missed), np.uint64)
        return MissedPurges(namespace_ids=[*whole], keys=np.sort(keys), tags=np.sort(tags))

    def _from_summary(self, number: int) -> MissedPurges:
        if self._last_unknown() > number:
            return MissedPurges(is_everything=True, excess="all its blocks")
        ids = [id_ for id_, purged_at in self._namespaces.items() if purged_at > number]
        has_any_tag = self._tags_to > number
        losses = [f"its blocks of {len(ids)} purged namespaces"] if ids else []
        losses += ["its blocks with tags or salts"] if has_any_tag else []
        excess = " and ".join(losses) or None
        return MissedPurges(namespace_ids=ids, has_any_tag=has_any_tag, excess=excess)

    def _add_namespace(self, record: pb.PurgeRecord) -> None:
        id_ = record.namespace_id
        self._namespaces[id_] = max(self._namespaces.get(id_, 0), record.number)
        if len(self._namespaces) > MAX_SUMMARY_NAMESPACES:
            oldest = min(self._namespaces, key=self._namespaces.__getitem__)
            self._unknown_to = max(self._unknown_to, self._namespaces.pop(oldest))

    def _add_details(self, record: pb.PurgeRecord) -> None:
        key_digests = b""
        if record.keys:
            id_words = np.frombuffer(record.namespace_id, np.uint64)[np.newaxis]
            key_words = np.frombuffer(record.keys, np.uint64).reshape(-1, 4)
            key_digests = _digests_of(id_words, key_words).tobytes()
        namespace_id = b"" if record.tag_digest else record.namespace_id
        self._details.append(_OldPurge(record.number, namespace_id, record.tag_digest, key_digests))
        self._details_size += self._details[-1].size
        while self._details_size > _MAX_DIGESTS:
            oldest = self._details.popleft()
            self._details_size -= oldest.size
            self._detailed_after = oldest.number

    def _forget_details(self) -> None:
        self._details.clear()
        self._details_size = 0
        self._detailed_after = self.forgotten_to


def _digests_of(id_words: _Digests, key_words: _Digests) -> _Digests:
    """One number for each row. If two keys share one, a purge only removes a block too many."""
    id_terms, key_terms = id_words * _FACTORS[:2], key_words * _FACTORS[2:]
    sums = [(terms ^ (terms >> np.uint64(32))).sum(axis=1) for terms in (id_terms, key_terms)]
    digests: _Digests = sums[0] + sums[1]
    return digests
