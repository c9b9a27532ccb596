"""Reads an engine's reply, and detects a request that vLLM aborted but reported as a success.

An engine that is shutting down stays healthy, and aborts its requests under status 200. A quote
inside a JSON string is escaped, so no generated text can match the patterns below.
"""

import re
from collections.abc import AsyncIterator

import aiohttp

from kvpool_server.route.engines import EngineFailed
from kvpool_server.route.response_writer import DONE_EVENT

_ABORT = re.compile(rb'"finish_reason": ?"abort"')
_ENDING = re.compile(rb'"finish_reason": ?"|^data: \{"error"')
_ONLY_ROLE = re.compile(rb'"delta": ?\{"role": ?"\w+", ?"content": ?""\}')
_ONLY_USAGE = re.compile(rb'"choices": ?\[\]')


def check_not_aborted(data: bytes) -> None:
    """Raise EngineFailed if a reply or an event says that the request was aborted."""
    if _ABORT.search(data):
        raise EngineFailed("it aborted the request")


async def read_events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield a stream's server-sent events. Raises EngineFailed if the request was aborted.

    A chat's first event holds only the role. It is held back until the next one arrives, so that
    until then the request can restart on any engine.
    """
    held = []
    has_ended = False
    async for event in _split_into_events(reply):
        check_not_aborted(event)
        has_ended = has_ended or bool(_ENDING.search(event))
        # If vLLM aborts a request before its first token, it sends no finish reason.
        if not has_ended and (event == DONE_EVENT or _ONLY_USAGE.search(event)):
            raise EngineFailed("it ended the stream without an answer")
        held.append(event)
        while held and not _ONLY_ROLE.search(event):
            yield held.pop(0)


async def _split_into_events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield whole events, of any length: the first may hold every token of the prompt."""
    rest = b""
    async for data in reply.content.iter_any():
        *whole, rest = (rest + data).split(b"\n\n")
        for event in whole:
            yield event
