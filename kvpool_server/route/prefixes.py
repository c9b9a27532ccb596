"""Identifies the prefixes of a request's prompt from its JSON alone, with no tokenizer.

The prompt is cut into spans, and each span ends a prefix. Requests that share a prefix have the
same digest for it.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

_SPAN_BYTES = 512
_SPAN_TOKENS = 128
_MAX_SPANS = 8192
# An image or other media item counts as this much text.
_MEDIA_BYTES = 2048
# These fields change the KV of every token.
_CONTEXT_FIELDS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")


@dataclass
class PromptPrefixes:
    """The prefixes of one prompt, from the shortest to the whole."""

    digests: list[bytes] = field(default_factory=list)
    # For each digest, how much of the prompt an engine has cached if it was sent that prefix.
    sizes_bytes: list[int] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        """The size of the whole prompt."""
        return self.sizes_bytes[-1] if self.sizes_bytes else 0


def prefixes_of(body: Json) -> PromptPrefixes:
    """Read a request's body. Any JSON object is accepted, since the engine validates requests."""
    prefixes = PromptPrefixes()
    digest = _digest(_encode([body.get(name) for name in _CONTEXT_FIELDS]))
    for span, span_bytes, is_from_assistant in itertools.islice(_spans(body), _MAX_SPANS):
        digest = _digest(digest + span)
        if is_from_assistant and prefixes.digests:
            # The engine that was sent the previous prefix generated this span, so it has it too.
            prefixes.sizes_bytes[-1] += span_bytes
        else:
            prefixes.digests.append(digest)
            prefixes.sizes_bytes.append(prefixes.size_bytes + span_bytes)
    return prefixes


def has_media(body: Json) -> bool:
    return not all(
        _is_text(part) for message in _messages(body) for part in _content_parts(message)
    )


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {int}


def _spans(body: Json) -> Iterator[tuple[bytes, int, bool]]:
    """Yield each span, the size that it counts as, and whether the assistant wrote it.

    A message always ends a span, so that a chat's next turn repeats all of this turn's digests.
    """
    for name in ("tools", "documents", "prompt"):
        if body.get(name):
            yield from ((span, len(span), False) for span in _split(body[name]))
    for message in _messages(body):
        is_from_assistant = message.get("role") == "assistant"
        for part in _content_parts(message) or [message]:
            if part is message or _is_text(part):
                yield from ((span, len(span), is_from_assistant) for span in _split(part))
            else:
                yield _encode(part), _MEDIA_BYTES, is_from_assistant


def _split(value: Any) -> Iterator[bytes]:
    if is_token_list(value):
        starts = range(0, len(value), _SPAN_TOKENS)
        return (_encode(value[start : start + _SPAN_TOKENS]) for start in starts)
    text = _encode(value)
    return (text[start : start + _SPAN_BYTES] for start in range(0, len(text), _SPAN_BYTES))


def _messages(body: Json) -> list[Json]:
    messages = body.get("messages")
    return [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []


def _content_parts(message: Json) -> list[Any]:
    """The items of a message's content, if that is a list and not a plain string."""
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and part.get("type") == "text")


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, sort_keys=True).encode(errors="replace")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
