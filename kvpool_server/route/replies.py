"""Reads an engine's reply, and tells an answer from the success that vLLM gives in place of one.

An engine that is shutting down stays healthy, and aborts its requests under status 200. A quote
inside a JSON string is escaped, so no generated text can match these patterns.
"""

import re
from collections.abc import AsyncIterator

import aiohttp

from kvpool_server.route.client import DONE
from kvpool_server.route.engines import EngineFailed

_ABORT = re.compile(rb'"finish_reason": ?"abort"')
_ENDING = re.compile(rb'"finish_reason": ?"|^data: \{"error"')
_ONLY_ROLE = re.compile(rb'"delta": ?\{"role": ?"\w+", ?"content": ?""\}')
_ONLY_USAGE = re.compile(rb'"choices": ?\[\]')


def check_not_aborted(data: bytes) -> None:
    if _ABORT.search(data):
        raise EngineFailed("it aborted the request")


async def events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """A chat's role waits for what follows it, so that until then any engine can start afresh."""
    held, has_ended = [], False
    async for event in _split(reply):
        check_not_aborted(event)
        has_ended = has_ended or bool(_ENDING.search(event))
        # vLLM leaves out the abort of a request that has had no token.
        if not has_ended and (event == DONE or _ONLY_USAGE.search(event)):
            raise EngineFailed("it ended the stream without an answer")
        held.append(event)
        while held and not _ONLY_ROLE.search(event):
            yield held.pop(0)


async def _split(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Whole events only. The first may hold every token of the prompt, so no length is assumed."""
    rest = b""
    async for data in reply.content.iter_any():
        *whole, rest = (rest + data).split(b"\n\n")
        for event in whole:
            yield event
