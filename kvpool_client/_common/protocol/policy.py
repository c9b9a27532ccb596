"""Checks what a request asks for its blocks, and builds the Policy message that says so."""

import hashlib
import math
import numbers
from collections.abc import Iterable

from kvpool_client._proto import kvpool_pb2 as pb

MAX_TAGS = 8
MAX_TAG_BYTES = 128
MAX_DURATION_S = 366 * 86400
DIGEST_BYTES = 8


def make_policy(ttl_s: object = None, retain_s: object = None, tags: object = ()) -> pb.Policy:
    """Raises TypeError or ValueError, with the cause and the fix."""
    policy = pb.Policy(tags=_read_tags(tags))
    if ttl_s is not None:
        policy.ttl_ms = duration_ms("ttl_s", ttl_s)
        if not policy.ttl_ms:
            raise ValueError("ttl_s must be above 0. Leave it out for the pool's default")
    if retain_s is not None:
        policy.retain_ms = duration_ms("retain_s", retain_s)
    return policy


def is_binding(policy: pb.Policy) -> bool:
    """Whether nothing may be saved unless the master acknowledges this policy.

    A cache salt alone asks for nothing. A purge by salt says if there are blocks that lack theirs.
    """
    return bool(policy.ttl_ms or policy.retain_ms or policy.tags)


def describe_unretained(count: int) -> str:
    return f"{count:,} blocks were not retained, since the share that may be retained is full"


def duration_ms(name: str, seconds: object) -> int:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {_shown(seconds)}")
    if seconds < 0 or not seconds <= MAX_DURATION_S:  # The second is also true of NaN.
        raise ValueError(f"{name} must be 0 to {MAX_DURATION_S} seconds, which is 366 days")
    return math.ceil(1000 * float(seconds))


def check_tag(tag: object) -> str:
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be text, not {_shown(tag)}")
    data = tag[: MAX_TAG_BYTES + 1].encode(errors="replace")
    if not 0 < len(data) <= MAX_TAG_BYTES or data.decode() != tag:
        raise ValueError(f"a tag must be 1 to {MAX_TAG_BYTES} bytes of UTF-8, unlike {_shown(tag)}")
    return tag


def tag_digest(tag: str) -> bytes:
    return _digest("tag", tag)


def salt_digest(cache_salt: str) -> bytes:
    return _digest("salt", cache_salt)


def _digest(kind: str, text: str) -> bytes:
    return hashlib.sha256(f"{kind} {text}".encode(errors="surrogatepass")).digest()[:DIGEST_BYTES]


def _read_tags(tags: object) -> list[str]:
    if isinstance(tags, str | bytes | dict) or not isinstance(tags, Iterable):
        raise TypeError(f"tags must be a list of text, not {_shown(tags)}. For one, write [tag]")
    listed = [tag for tag, _ in zip(tags, range(MAX_TAGS + 1), strict=False)]
    if len(listed) > MAX_TAGS:
        raise ValueError(f"a request takes at most {MAX_TAGS} tags")
    return [*dict.fromkeys(map(check_tag, listed))]


def _shown(value: object) -> str:
    return ascii(value[:40]) if isinstance(value, str) else f"a {type(value).__name__}"
