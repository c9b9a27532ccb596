"""Puts and gets test blocks whose bytes are derived from their keys, so any can be checked."""

import hashlib

from kvpool_client import PutOutcome


def names(prefix, count):
    """Returns `count` keys that start with `prefix`."""
    return [f"{prefix} {number}" for number in range(count)]


def value_of(key, size):
    return hashlib.shake_128(key.encode()).digest(size)


def put_all(agent, keys, size=10_000):
    assert set(agent.put(keys, [value_of(key, size) for key in keys])) == {PutOutcome.STORED}


def count_hits(agent, keys, size=10_000):
    """Gets the keys and returns how many hit. Every hit must be exact, and every miss zeros."""
    into = [bytearray(b"x" * size) for _ in keys]
    hits = agent.get(keys, into)
    for key, is_hit, value in zip(keys, hits, into, strict=True):
        assert value == (value_of(key, size) if is_hit else bytes(size))
    return sum(hits)
