"""Groups clients' calls into requests.

An engine's request begins with its Admit. An agent's begins with a get, or with a put that follows
none. Later reserves carry no request id, so they are matched by their keys. docs/eviction.md has
the rules, under "What counts as an access".
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kvpool_client._common.protocol.constants import KEY
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.capture.admissions import WaitingPrompts
from kvpool_server.replay.trace import BLOCK_TOKENS

_IDLE_MS = 120_000  # A request with no call for this long is over.
_POLLING_MS = 5000  # A get that missed, and is repeated within this time, is the same request.
_MAX_OPEN_KEYS = 1 << 20  # Past this the oldest request is closed, and its later saves stand alone.

_Scope = tuple[int, bytes]  # An engine's client id or 0 for agents, and a namespace.


@dataclass(eq=False, slots=True)
class CapturedRequest:
    """One request, with its real keys. LiveDetails describes the fields that they share."""

    scope: _Scope
    is_engine: bool
    time_ms: int
    keys: list[bytes]  # The prompt's, and then the output's.
    prompt_blocks: int
    found_blocks: int
    stored_blocks: int
    block_bytes: int
    block_tokens: int = BLOCK_TOKENS
    prompt_tokens: int = 0  # 0 if it is not known.
    held_tokens: int = 0
    last_call_ms: int = 0
    was_located: bool = False
    is_prompt_saved: bool = False


@dataclass
class _OpenKeys:
    """The open requests of one scope, by their keys. Where two share a key, the newer has it."""

    by_key: dict[bytes, CapturedRequest] = field(default_factory=dict)
    by_last_key: dict[bytes, CapturedRequest] = field(default_factory=dict)


class RequestAssembler:
    """Takes calls in order of time, and gives requests in the order in which they began."""

    def __init__(self) -> None:
        self._waiting = WaitingPrompts()
        self._open: deque[CapturedRequest] = deque()
        self._open_keys: dict[_Scope, _OpenKeys] = {}
        self._open_count = 0  # Of requests and their keys.
        # Engines admit requests in only one of a hybrid model's namespaces. This has its blocks'
        # tokens. `plan` works out the other cache groups from the model.
        self._block_tokens: dict[bytes, int] = {}
        self._now_ms = 0

    def add(self, call: pb.CapturedCall) -> None:
        self._now_ms = call.time_ms
        match call.WhichOneof("operation"):
            case "admit" if call.is_engine and call.admit.block_tokens:
                self._on_admit(call)
            case "locate" if call.keys and call.is_engine:
                self._waiting.add(call)
            case "locate" if call.keys:
                self._on_get(call)
            case "reserve" if call.keys:
                if not call.is_engine or call.namespace_id in self._block_tokens:
                    self._on_reserve(call)

    def take_closed(self, closes_all: bool = False) -> Iterator[CapturedRequest]:
        while self._open and (
            closes_all
            or self._open_count > _MAX_OPEN_KEYS
            or self._open[0].last_call_ms + _IDLE_MS < self._now_ms
        ):
            request = self._open.popleft()
            self._open_count -= 1 + len(request.keys)
            self._unindex(request)
            yield request

    def _on_admit(self, call: pb.CapturedCall) -> None:
        self._block_tokens[call.namespace_id] = call.admit.block_tokens
        if (locate := self._waiting.take(call)) is not None:
            request = self._begin(call, _split(locate.keys), locate)
            request.prompt_tokens = call.admit.prompt_tokens
            request.held_tokens = call.admit.held_tokens

    def _on_get(self, call: pb.CapturedCall) -> None:
        keys = _split(call.keys)
        earlier = self._keys_of(call).by_last_key.get(keys[-1])
        is_polling = (
            earlier
            and not earlier.is_prompt_saved
            and earlier.found_blocks < earlier.prompt_blocks
            and call.time_ms < earlier.last_call_ms + _POLLING_MS
        )
        if earlier and is_polling:
            earlier.last_call_ms = call.time_ms
        else:
            self._begin(call, keys, call).was_located = True

    def _on_reserve(self, call: pb.CapturedCall) -> None:
        keys, open_keys = _split(call.keys), self._keys_of(call)
        request = open_keys.by_key.get(keys[-1])
        if request and _may_save(request, call, len(keys)):
            self._save(request, call, request.keys.index(keys[-1]) + 1)
            return
        for count in range(len(keys) - 1, -1, -1):  # How many of the keys the request has already.
            request = open_keys.by_last_key.get(keys[count - 1] if count else call.reserve.parent)
            if request and (_may_save(request, call, count) or (not count and request.was_located)):
                self._extend(request, call, keys, count)
                return
        request = self._begin(call, keys, call)
        if call.is_engine:  # It read nothing, or it began before the capture.
            request.prompt_blocks = request.found_blocks = 0
        self._save(request, call, len(keys))

    def _begin(
        self, call: pb.CapturedCall, keys: list[bytes], answered: pb.CapturedCall
    ) -> CapturedRequest:
        request = CapturedRequest(
            scope=_scope_of(call),
            is_engine=call.is_engine,
            time_ms=call.time_ms,
            keys=keys,
            prompt_blocks=len(keys),
            found_blocks=answered.found_keys,
            stored_blocks=answered.found_keys,
            block_bytes=answered.block_bytes,
            block_tokens=self._block_tokens.get(call.namespace_id, BLOCK_TOKENS),
            last_call_ms=call.time_ms,
        )
        self._open.append(request)
        self._open_count += 1
        if keys:
            self._index(request, call, keys)
        return request

    def _extend(
        self, request: CapturedRequest, call: pb.CapturedCall, keys: list[bytes], known: int
    ) -> None:
        """Add the reserve's keys after the first `known`, which end the request so far."""
        del self._keys_of(call).by_last_key[request.keys[-1]]
        if not (request.is_engine or request.is_prompt_saved):  # It got only the part that hit.
            if request.found_blocks == request.prompt_blocks:
                request.found_blocks += max(0, call.found_keys - known)
            request.prompt_blocks += len(keys) - known
        request.keys += keys[known:]
        self._index(request, call, keys[known:])
        self._save(request, call, len(request.keys))

    def _save(self, request: CapturedRequest, call: pb.CapturedCall, end: int) -> None:
        """A reserve has reached the request's block before `end`."""
        request.is_prompt_saved |= end >= request.prompt_blocks
        # An agent may put only the keys that missed, wherever they are.
        request.stored_blocks = max(
            request.stored_blocks, end, 0 if request.is_engine else request.prompt_blocks
        )
        request.block_bytes = call.block_bytes
        request.last_call_ms = call.time_ms

    def _keys_of(self, call: pb.CapturedCall) -> _OpenKeys:
        return self._open_keys.setdefault(_scope_of(call), _OpenKeys())

    def _index(self, request: CapturedRequest, call: pb.CapturedCall, new: list[bytes]) -> None:
        open_keys = self._keys_of(call)
        open_keys.by_key.update(dict.fromkeys(new, request))
        open_keys.by_last_key[new[-1]] = request
        self._open_count += len(new)

    def _unindex(self, request: CapturedRequest) -> None:
        if not (request.keys and (open_keys := self._open_keys.get(request.scope))):
            return
        for key in request.keys:
            if open_keys.by_key.get(key) is request:
                del open_keys.by_key[key]
        if open_keys.by_last_key.get(request.keys[-1]) is request:
            del open_keys.by_last_key[request.keys[-1]]
        if not (open_keys.by_key or open_keys.by_last_key):
            del self._open_keys[request.scope]


def _may_save(request: CapturedRequest, reserve: pb.CapturedCall, shared_keys: int) -> bool:
    """Whether a reserve, of which the request has so many leading keys, is that request's own."""
    if request.is_engine:
        return True
    was_evicted = request.found_blocks == request.prompt_blocks and reserve.found_keys < shared_keys
    return not (request.is_prompt_saved or was_evicted)


def _scope_of(call: pb.CapturedCall) -> _Scope:
    return (call.client_id if call.is_engine else 0), call.namespace_id


def _split(keys: bytes) -> list[bytes]:
    split: list[bytes] = np.frombuffer(keys, KEY).tolist()
    return split
