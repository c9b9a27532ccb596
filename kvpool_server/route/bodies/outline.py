"""Finds what the router needs to know of a JSON body. It does no I/O."""

import array
import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.prefixes import PromptPrefixes, has_media, is_token_list, prefixes_of
from kvpool_server.route.resumable import is_resumable

# Parsing takes up to 200 bytes of memory for each value, so a body with more is not parsed.
_MAX_VALUES = 2_000_000
_MAX_FIELDS = 1024
_MAX_NAME_BYTES = 256
_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_SEPARATOR = re.compile(r"[ \t\r\n,:]*")


class FieldRange(NamedTuple):
    """Where one top-level field is in a body, in bytes."""

    start: int  # Of its name.
    value_start: int
    stop: int


@dataclass
class BodyOutline:
    """What the router knows of a body. The defaults describe one that it did not parse."""

    fields: dict[str, FieldRange] | None = None  # Without them, the body cannot be edited.
    prefixes: PromptPrefixes = field(default_factory=PromptPrefixes)
    is_resumable: bool = False
    has_media: bool = False
    token_ids: Sequence[int] = ()  # The prompt, if it is given as tokens.


def count_values(data: bytes | bytearray) -> int:
    """An upper bound on the number of values inside a JSON document."""
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def outline_of(data: bytes | bytearray, api: GenerationApi) -> BodyOutline | str:
    """Returns the outline, or the reason why the body is not a JSON object."""
    if count_values(data) > _MAX_VALUES:
        return BodyOutline() if _OBJECT_START.match(data) else "it does not start with '{'"
    try:
        outline = _describe(data, api)
        outline.fields = find_fields(data)
    except ValueError as error:
        return str(error)
    except RecursionError:
        return "it is nested too deeply. Flatten it."
    outline.is_resumable &= outline.fields is not None
    return outline


def find_fields(data: bytes | bytearray) -> dict[str, FieldRange] | None:
    """Locate the fields of a valid JSON object. Returns None if it is unlike any real request."""
    opening = _OBJECT_START.match(data)
    if not opening or not json.detect_encoding(data).startswith("utf-8"):
        return None
    text = data.decode("latin-1")  # It has the same structure, with one character for each byte.
    decoder = json.JSONDecoder()

    def skip_separator(position: int) -> int:
        found = _SEPARATOR.match(text, position)
        return found.end() if found else position

    fields: dict[str, FieldRange] = {}
    start = skip_separator(opening.end())
    while text[start] != "}":
        name_stop = decoder.raw_decode(text, start)[1]
        if len(fields) >= _MAX_FIELDS or name_stop - start > _MAX_NAME_BYTES:
            return None
        value_start = skip_separator(name_stop)
        stop = decoder.raw_decode(text, value_start)[1]
        fields[json.loads(data[start:name_stop])] = FieldRange(start, value_start, stop)
        start = skip_separator(stop)
    return fields


def _describe(data: bytes | bytearray, api: GenerationApi) -> BodyOutline:
    body = json.loads(data)
    if not isinstance(body, dict):
        raise ValueError(f"it is a {type(body).__name__}")
    outline = BodyOutline(
        prefixes=prefixes_of(body),
        is_resumable=api.has_choices and is_resumable(body, api is GenerationApi.CHAT),
        has_media=has_media(body),
    )
    if api is GenerationApi.COMPLETIONS and is_token_list(body.get("prompt")):
        with contextlib.suppress(OverflowError):  # No engine has such a token.
            outline.token_ids = array.array("I", body["prompt"])
    return outline
