"""The loads and saves that admins have paused, and the answers that stand in for them."""

import logging

from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_PAUSED, TICKET
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.master._table import Table

logger = logging.getLogger(__name__)

_ALL = b""
_ABSENT_AS_PAUSED = bytes.maketrans(bytes([pb.ABSENT]), bytes([pb.PAUSED]))


class Pauses:
    def __init__(self) -> None:
        self._paused: dict[str, set[bytes]] = {"loads": set(), "saves": set()}
        self.number = 0

    def message(self) -> pb.Pauses:
        loads, saves = (sorted(ids) for ids in self._paused.values())
        return pb.Pauses(number=self.number, loads=loads, saves=saves)

    def learn(self, pauses: pb.Pauses) -> None:
        """Take over what an earlier master left with a segment, unless a later word is known."""
        if pauses.number > self.number:
            self.number = pauses.number
            for operation in self._paused:
                self._paused[operation] = ids = set(getattr(pauses, operation))
                if ids:
                    logger.warning("%s are still paused; 'kvpool status' shows where", operation)

    def ask(self, request: pb.PauseRequest, now_ns: int) -> pb.PauseReply:
        checks.check_namespace_ids(request.namespace_ids, MAX_PAUSED)
        named = set(request.namespace_ids)
        changed = {}
        for operation, ids in self._paused.items():
            if getattr(request, operation) and request.undo:
                changed[operation] = ids - named if named else set()
            elif getattr(request, operation):
                changed[operation] = ids | (named or {_ALL})
        if any(len(ids - {_ALL}) > MAX_PAUSED for ids in changed.values()):
            raise checks.BadRequest(
                f"at most {MAX_PAUSED} namespaces can be paused. Pause the whole pool instead."
            )
        self._paused.update(changed)
        self.number = max(now_ns, self.number + 1)
        where = " ".join(sorted(id_.hex()[:8] for id_ in named)) or "every namespace"
        for operation in changed:
            logger.warning("%s %s in %s", "resumed" if request.undo else "paused", operation, where)
        return pb.PauseReply(**{f"all_{name}": _ALL in ids for name, ids in self._paused.items()})

    def covers(self, operation: str, namespace_id: bytes) -> bool:
        return _ALL in (ids := self._paused[operation]) or namespace_id in ids

    def document(self) -> dict[str, list[str]]:
        return {
            operation: sorted(id_.hex() or "*" for id_ in ids)
            for operation, ids in self._paused.items()
        }


def refuse_load(request: pb.Request, reply: pb.Reply) -> bytes:
    """Answer a lookup or locate, and return its outcomes."""
    count = len(request.keys) // KEY_BYTES
    reply.outcomes = bytes([pb.ABSENT]) * count
    if request.HasField("locate"):
        reply.tickets = bytes(count * TICKET.itemsize)
    return reply.outcomes


def refuse_save(table: Table, request: pb.Request, reply: pb.Reply) -> bytes:
    """Answer a reserve, and return its outcomes."""
    outcomes = table.lookup(request.namespace_id, request.keys).translate(_ABSENT_AS_PAUSED)
    table.note_refused(request.namespace_id, request.keys)
    reply.outcomes, reply.tickets = outcomes, bytes(len(outcomes) * TICKET.itemsize)
    return outcomes
