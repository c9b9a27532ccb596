"""The loads and saves that admins have paused."""

import logging
from typing import Literal

from kvpool_client._common.protocol.constants import MAX_PAUSED
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.validation import BadRequest, check_namespace_ids

logger = logging.getLogger(__name__)

_ALL = b""  # In place of a namespace id, it stands for the whole pool.


class Pauses:
    """The namespaces in which loads, and those in which saves, are paused."""

    def __init__(self) -> None:
        self._paused: dict[str, set[bytes]] = {"loads": set(), "saves": set()}
        self.number = 0  # Rises with each change. Of two states, the one with the higher applies.

    def message(self) -> pb.Pauses:
        loads, saves = (sorted(ids) for ids in self._paused.values())
        return pb.Pauses(number=self.number, loads=loads, saves=saves)

    def merge(self, pauses: pb.Pauses) -> None:
        """Adopt the pauses that a segment kept from an earlier master, if they are newer."""
        if pauses.number > self.number:
            self.number = pauses.number
            for operation in self._paused:
                self._paused[operation] = set(getattr(pauses, operation))
                if self._paused[operation]:
                    logger.warning("%s are still paused; 'kvpool status' shows where", operation)

    def apply(self, request: pb.PauseRequest, now_ns: int) -> pb.PauseReply:
        """Pause or resume. A request that is refused changes nothing."""
        check_namespace_ids(request.namespace_ids, MAX_PAUSED)
        named = set(request.namespace_ids)
        changed = {}
        for operation, ids in self._paused.items():
            if not getattr(request, operation):
                continue
            if request.undo:
                changed[operation] = ids - named if named else set()
            else:
                changed[operation] = ids | (named or {_ALL})
        if any(len(ids - {_ALL}) > MAX_PAUSED for ids in changed.values()):
            raise BadRequest(
                f"at most {MAX_PAUSED} namespaces can be paused. Pause the whole pool instead."
            )
        self._paused.update(changed)
        self.number = max(now_ns, self.number + 1)
        where = " ".join(sorted(id_.hex()[:8] for id_ in named)) or "every namespace"
        for operation in changed:
            logger.warning("%s %s in %s", "resumed" if request.undo else "paused", operation, where)
        return pb.PauseReply(
            all_loads=_ALL in self._paused["loads"], all_saves=_ALL in self._paused["saves"]
        )

    def is_paused(self, operation: Literal["loads", "saves"], namespace_id: NamespaceId) -> bool:
        ids = self._paused[operation]
        return _ALL in ids or namespace_id in ids

    def document(self) -> dict[str, list[str]]:
        """The `paused` part of the status document."""
        return {
            operation: sorted(id_.hex() or "*" for id_ in ids)
            for operation, ids in self._paused.items()
        }
