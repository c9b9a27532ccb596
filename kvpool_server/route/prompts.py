"""Names each prefix of a request from its JSON alone, with no tokenizer."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

_PIECE_BYTES = 512
_PIECE_TOKENS = 128
_MAX_MARKS = 8192
# What an image or other item counts as, in bytes of text.
_MEDIA_SIZE = 2048
# These change the KV of every token.
_CONTEXT = ("model", "cache_salt", "chat_template", "chat_template_kwargs")


@dataclass
class Prompt:
    marks: list[bytes] = field(default_factory=list)  # Each stands for everything up to it.
    ends: list[int] = field(default_factory=list)  # How much an engine holds that saw each mark.

    @property
    def size(self) -> int:
        return self.ends[-1] if self.ends else 0


def read_prompt(body: Json) -> Prompt:
    """Takes any JSON object, since it is for the engine to say what is wrong with a request."""
    prompt, mark = Prompt(), _digest(_encode([body.get(name) for name in _CONTEXT]))
    for piece, size, is_answer in itertools.islice(_pieces(body), _MAX_MARKS):
        mark = _digest(mark + piece)
        if is_answer and prompt.marks:  # The engine that was asked the question wrote this.
            prompt.ends[-1] += size
        else:
            prompt.marks.append(mark)
            prompt.ends.append(prompt.size + size)
    return prompt


def has_media(body: Json) -> bool:
    return not all(_is_text(part) for message in _messages(body) for part in _parts(message))


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {int}


def _pieces(body: Json) -> Iterator[tuple[bytes, int, bool]]:
    """A message always ends a piece, so that a chat's next turn repeats all of its marks."""
    for name in ("tools", "documents", "prompt"):
        if body.get(name):
            yield from ((piece, len(piece), False) for piece in _cut(body[name]))
    for message in _messages(body):
        is_answer = message.get("role") == "assistant"
        for part in _parts(message) or [message]:
            if part is message or _is_text(part):
                yield from ((piece, len(piece), is_answer) for piece in _cut(part))
            else:
                yield _encode(part), _MEDIA_SIZE, is_answer


def _cut(value: Any) -> Iterator[bytes]:
    if is_token_list(value):
        starts = range(0, len(value), _PIECE_TOKENS)
        return (_encode(value[start : start + _PIECE_TOKENS]) for start in starts)
    text = _encode(value)
    return (text[start : start + _PIECE_BYTES] for start in range(0, len(text), _PIECE_BYTES))


def _messages(body: Json) -> list[Json]:
    messages = body.get("messages")
    return [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []


def _parts(message: Json) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and part.get("type") == "text")


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, sort_keys=True).encode(errors="replace")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
