"""A request's JSON body, and the edited copies of it that are sent to engines."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.bodies.outline import BodyOutline, find_fields
from kvpool_server.route.prefixes import Json

_MAX_READ_BYTES = 64 << 10
_CHUNK_BYTES = 256 << 10
_UNREAD = object()


@dataclass(frozen=True)
class OutgoingBody:
    """A body for an engine. Each piece is new bytes, or a range of `source`."""

    pieces: Sequence[bytes | range]
    source: bytes | bytearray = b""
    on_sent: Callable[[], None] | None = None  # Called once `source` has been read.

    @classmethod
    def of_bytes(cls, data: bytes | bytearray) -> "OutgoingBody":
        return cls([range(len(data))], data)

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.pieces))

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the body a little at a time, so that it is never copied whole."""
        chunk = bytearray()
        for piece in self.pieces:
            if isinstance(piece, bytes):
                chunk += piece
                continue
            for start in piece[::_CHUNK_BYTES]:
                chunk += self.source[start : min(start + _CHUNK_BYTES, piece.stop)]
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        if self.on_sent:
            self.on_sent()
        if chunk:
            yield bytes(chunk)


@dataclass(frozen=True)
class RequestBody:
    """The body of a generation request: the client's own bytes, and their outline."""

    api: GenerationApi
    data: bytes | bytearray
    outline: BodyOutline

    @property
    def is_editable(self) -> bool:
        return self.outline.fields is not None

    def get(self, name: str) -> Any:
        """A top-level field's value, or None. One too large to parse is of no JSON type."""
        if not (place := (self.outline.fields or {}).get(name)):
            return None
        if place.stop - place.value_start <= _MAX_READ_BYTES:
            with contextlib.suppress(RecursionError):
                return json.loads(self.data[place.value_start : place.stop])
        return _UNREAD

    def pick(self, names: Collection[str]) -> Json:
        """Those of these fields that the body has, and that are small enough to parse."""
        values = ((name, self.get(name)) for name in self.outline.fields or () if name in names)
        return {name: value for name, value in values if value is not _UNREAD}

    def edited(self, changes: Json, without: Collection[str] = ()) -> OutgoingBody:
        """The body with some fields set and others removed, or as it is if it is not editable."""
        if self.outline.fields is None:
            return OutgoingBody.of_bytes(self.data)
        fields: list[bytes | range] = [
            range(place.start, place.stop)
            for name, place in self.outline.fields.items()
            if name not in changes and name not in without
        ]
        if changes:
            fields.append(json.dumps(changes)[1:-1].encode())
        separated = [piece for field in fields for piece in (b",", field)][1:]
        return OutgoingBody([b"{", *separated, b"}"], self.data)

    def with_prompt(self, token_ids: Sequence[int]) -> "RequestBody":
        """A completion of these tokens, whose KV is in the same cache as this request's."""
        data = json.dumps(self.pick(("model", "cache_salt")) | {"prompt": token_ids}).encode()
        outline = BodyOutline(find_fields(data), self.outline.prefixes, token_ids=token_ids)
        return RequestBody(GenerationApi.COMPLETIONS, data, outline)
