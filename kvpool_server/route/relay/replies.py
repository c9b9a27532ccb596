"""Checks the JSON documents in an engine's reply: their form, and whether they report an abort.

An engine that is shutting down stays healthy, and aborts its requests under status 200. A quote
inside a JSON string is escaped, so no generated text can match the patterns below.
"""

import re
from typing import Any

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.engines.client import EngineClient, parse_object
from kvpool_server.route.errors import EngineFailed, MalformedReply
from kvpool_server.route.prefixes import Json, is_token_list

MAX_REPLY_BYTES = 256 << 20  # Of an answer that may be resumed, which must be parsed whole.
MAX_HELD_BYTES = 4 << 20  # Any other answer that is longer is passed on as it arrives.
# Parsing a longer document would delay other clients' streams.
MAX_CHECKED_BYTES = 1 << 20
_EDGE_BYTES = 4096
_ID = re.compile(rb'"id": ?"([^"\\]*)"')
_ABORT = re.compile(rb'"finish_reason": ?"abort"')


async def check_status(engine: EngineClient, status: int, content: bytes | bytearray) -> None:
    """Raise EngineFailed if a status is the engine's fault, and not the request's."""
    reason = f"its status is {status}, with {bytes(content[:300])!r}"
    if status < 200 or 300 <= status < 400:
        raise MalformedReply(reason)
    if status in (502, 503, 504) or (status >= 500 and not await engine.check_health()):
        raise EngineFailed(reason)


def read_document(
    api: GenerationApi, data: bytes | bytearray, must_parse: bool = False
) -> Json | None:
    """Check and parse a whole reply or an event. Returns None if it is too long to parse."""
    if api.has_choices and _ABORT.search(data):
        raise EngineFailed("it aborted the request")
    if len(data) > MAX_CHECKED_BYTES and not must_parse:
        if data[:_EDGE_BYTES].lstrip()[:1] + data[-_EDGE_BYTES:].rstrip()[-1:] != b"{}":
            raise MalformedReply("it sent something other than a JSON object")
        return None
    document = parse_object(data)
    if api.has_choices and not document.get("error") and not _is_completion(document):
        raise MalformedReply(f"it sent {bytes(data[:100])!r}, which is not a completion")
    return document


def check_answer(api: GenerationApi, document: Json) -> None:
    """Check a whole answer of the Responses or the Messages API. Raises EngineFailed."""
    if api.has_choices or document.get("error"):
        return
    items = document.get("output" if api is GenerationApi.RESPONSES else "content", [])
    if not isinstance(document.get("id"), str) or not isinstance(items, list):
        raise MalformedReply(f"it sent a JSON object that is not an answer of {api.value}")
    if is_aborted(api, document):
        raise EngineFailed("it aborted the request")


def is_aborted(api: GenerationApi, document: Json) -> bool:
    """Whether a finished answer of the Responses or the Messages API was cut short."""
    if api is GenerationApi.MESSAGES:
        return "usage" in document and not document.get("stop_reason")
    # Only a background response can be cancelled by its client.
    return document.get("status") == "cancelled" and not document.get("background")


def response_id_of(document: Json | None, data: bytes | bytearray) -> str:
    """The id of the response that a reply or an event belongs to, if it gives one."""
    if document is None:
        found = _ID.search(data, 0, _EDGE_BYTES)
        return found[1].decode(errors="replace") if found else ""
    for holder in (document.get("response"), document.get("message"), document):
        if isinstance(holder, dict) and isinstance(holder.get("id"), str):
            return str(holder["id"])
    return ""


def _is_completion(document: Json) -> bool:
    choices, usage = document.get("choices"), document.get("usage")
    return (
        isinstance(choices, list)
        and all(map(_is_choice, choices))
        and isinstance(usage, dict | None)
        and _is_tokens_or_absent(document.get("prompt_token_ids"))
    )


def _is_choice(choice: Any) -> bool:
    if not isinstance(choice, dict):
        return False
    output = choice.get("delta", choice.get("message", choice))
    return (
        isinstance(output, dict)
        and all(isinstance(output.get(name), str | None) for name in ("text", "content"))
        and all(_is_tokens_or_absent(choice.get(n)) for n in ("token_ids", "prompt_token_ids"))
    )


def _is_tokens_or_absent(value: Any) -> bool:
    return not value or is_token_list(value)
