"""Finds the engine that has a stored response. vLLM keeps each in one engine's memory."""

import asyncio
import hashlib
from collections import OrderedDict
from urllib.parse import quote

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.engines.client import EngineClient, Headers
from kvpool_server.route.engines.roster import EngineRoster
from kvpool_server.route.errors import EngineFailed, RequestFailed

_MAX_REMEMBERED = 100_000
_MAX_ID_LENGTH = 512
_SEARCH_TIMEOUT_S = 5.0


def path_of(response_id: str) -> str | None:
    """A stored response's path on an engine, or None if the id could lead to another path."""
    is_one_segment = response_id.strip(".") and not {"/", "\\"} & {*response_id}
    if not is_one_segment or not response_id.isprintable() or len(response_id) > _MAX_ID_LENGTH:
        return None
    return f"{GenerationApi.RESPONSES.value}/{quote(response_id, safe='')}"


def unavailable_message(owner: EngineClient) -> str:
    state = "is asleep" if owner.is_asleep else "does not answer"
    return (
        f"only {owner.url} has that response, and it {state}. "
        "Try again, or send the whole conversation as the input."
    )


class StoredResponses:
    """Remembers which engine gave each recent response, and asks the engines about any other.

    So a response is found after the router restarts, and through any of several routers.
    """

    def __init__(self, roster: EngineRoster) -> None:
        self._roster = roster
        self._urls: OrderedDict[bytes, str] = OrderedDict()  # The oldest first.

    def remember(self, response_id: str, engine: EngineClient) -> None:
        key = _key_of(response_id)
        self._urls[key] = engine.url
        self._urls.move_to_end(key)
        if len(self._urls) > _MAX_REMEMBERED:
            self._urls.popitem(last=False)

    async def owner_of(self, response_id: str, headers: Headers) -> EngineClient | None:
        """Returns None if no engine has it. Raises RequestFailed if that cannot be told."""
        url = self._urls.get(_key_of(response_id))
        owner = next((engine for engine in self._roster.decoders if engine.url == url), None)
        if not owner and (path := path_of(response_id)):
            owner = await self._search(path, headers)
        if owner:
            self.remember(response_id, owner)
        return owner

    async def _search(self, path: str, headers: Headers) -> EngineClient | None:
        async def ask(engine: EngineClient) -> EngineClient | None:
            async with engine.call("GET", path, headers) as reply:
                if reply.status >= 500:
                    raise EngineFailed(f"its status is {reply.status}")
                return engine if reply.status == 200 else None

        asking = [asyncio.create_task(ask(e)) for e in self._roster.decoders if e.is_up]
        is_certain = len(asking) == len(self._roster.decoders)
        try:
            for answer in asyncio.as_completed(asking, timeout=_SEARCH_TIMEOUT_S):
                try:
                    if owner := await answer:
                        return owner
                except (EngineFailed, asyncio.TimeoutError):
                    is_certain = False
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        if not is_certain:
            message = "an engine that may have that response does not answer. Try again."
            raise RequestFailed(503, message)
        return None


def _key_of(response_id: str) -> bytes:
    """A client can choose a response's id, and so its length."""
    return hashlib.blake2b(response_id.encode(errors="replace"), digest_size=16).digest()
