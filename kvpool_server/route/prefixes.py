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
# These fields of a message or a part are not in the prompt, and may differ from turn to turn.
_IGNORED_FIELDS = ("cache_control", "id", "status", "type")
# These hold a message's parts, or those of a tool's result.
_PART_FIELDS = ("content", "output")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text")
# A part of any other type is taken for media.
_STRUCTURED_TYPES = (
    *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
    *("thinking", "redacted_thinking", "refusal"),
)
# Claude Code starts its system prompt with this and a new hash each time. vLLM drops that part.
_BILLING_HEADER = "x-anthropic-billing-header"


@dataclass
class PromptPrefixes:
    """The prefixes of one prompt, from the shortest to the whole."""

    digests: list[bytes] = field(default_factory=list)
    # For each digest, how much of the prompt an engine has cached if it was sent that prefix.
    sizes_bytes: list[int] = field(default_factory=list)
    # How many of the prefixes come before the assistant's last message.
    num_answered: int = 0

    @property
    def size_bytes(self) -> int:
        """The size of the whole prompt."""
        return self.sizes_bytes[-1] if self.sizes_bytes else 0

    def head(self, count: int) -> "PromptPrefixes":
        """The `count` shortest prefixes."""
        return PromptPrefixes(self.digests[:count], self.sizes_bytes[:count])


def prefixes_of(body: Json) -> PromptPrefixes:
    """Read a request of any API. Any JSON object is accepted, since the engine validates it."""
    prefixes = PromptPrefixes()
    digest = _digest(_encode([body.get(name) for name in _CONTEXT_FIELDS]))
    for span, span_bytes, is_from_assistant in itertools.islice(_spans(body), _MAX_SPANS):
        digest = _digest(digest + span)
        if is_from_assistant and prefixes.digests:
            # The engine that was sent the previous prefix generated this span, so it has it too.
            prefixes.sizes_bytes[-1] += span_bytes
            prefixes.num_answered = len(prefixes.digests)
        else:
            prefixes.digests.append(digest)
            prefixes.sizes_bytes.append(prefixes.size_bytes + span_bytes)
    return prefixes


def has_media(body: Json) -> bool:
    return not all(
        _is_text(part)
        for message in _objects(body.get("messages"))
        for part in _content_parts(message)
    )


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {int}


def _spans(body: Json) -> Iterator[tuple[bytes, int, bool]]:
    """Yield each span, the size that it counts as, and whether the assistant wrote it.

    A message always ends a span, so that a chat's next turn repeats all of this turn's digests.
    """
    tools = [_without(tool, _IGNORED_FIELDS) for tool in _objects(body.get("tools"))]
    for value in (tools, body.get("documents"), body.get("prompt")):
        if value:
            yield from ((span, len(span), False) for span in _split(value))
    for message in _conversation(body):
        is_from_assistant = _is_from_assistant(message)
        label = _label(message)  # It joins the first part, so that a role alone is no prefix.
        for data, is_media in list(itertools.islice(_parts(message), _MAX_SPANS)) or [(b"", False)]:
            if is_media:
                yield label + data, _MEDIA_BYTES, is_from_assistant
            else:
                yield from ((span, len(span), is_from_assistant) for span in _cut(label + data))
            label = b""


def _conversation(body: Json) -> Iterator[Json]:
    """The messages of a chat or of the Messages API, or the items of the Responses API."""
    for name in ("system", "instructions"):
        if body.get(name):
            yield {"role": "system", "content": body[name]}
    if isinstance(body.get("input"), str):
        yield {"role": "user", "content": body["input"]}
    yield from _objects(body.get("input"))
    yield from _objects(body.get("messages"))


def _is_from_assistant(message: Json) -> bool:
    kind = message.get("type")  # In the Responses API, reasoning and tool calls have no role.
    is_generated = isinstance(kind, str) and (kind == "reasoning" or kind.endswith("_call"))
    return is_generated or message.get("role") == "assistant"


def _parts(holder: Json) -> Iterator[tuple[bytes, bool]]:
    """Yield the bytes of each part, and whether it is media.

    A string and a text part give the same bytes, since clients switch between the two forms.
    """
    for value in (holder[name] for name in _PART_FIELDS if holder.get(name)):
        for part in value if isinstance(value, list) else [value]:
            kind = part.get("type") if isinstance(part, dict) else None
            text = part.get("text") if kind in _TEXT_TYPES else part
            if isinstance(text, str):
                if not text.startswith(_BILLING_HEADER):
                    yield text.encode(errors="replace"), False
            elif kind in _STRUCTURED_TYPES:
                yield _label(part), False
                yield from _parts(part)
            else:
                yield _encode(_without(part, _IGNORED_FIELDS) if kind else part), True


def _label(holder: Json) -> bytes:
    """What a message or a part has besides its own parts, such as a role or a tool's arguments."""
    return _encode(_without(holder, _IGNORED_FIELDS + _PART_FIELDS))


def _without(value: Json, names: tuple[str, ...]) -> Json:
    return {name: item for name, item in value.items() if name not in names and item is not None}


def _split(value: Any) -> Iterator[bytes]:
    if is_token_list(value):
        starts = range(0, len(value), _SPAN_TOKENS)
        return (_encode(value[start : start + _SPAN_TOKENS]) for start in starts)
    return _cut(_encode(value))


def _cut(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _SPAN_BYTES] for start in range(0, len(data), _SPAN_BYTES))


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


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
