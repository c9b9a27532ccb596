"""Converts a caller's keys and a namespace's fields to the form that the master takes."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping

from kvpool_client import _native
from kvpool_client._common.protocol.constants import (
    MAX_BATCH_KEYS,
    MAX_USER_KEY_BYTES,
    NAMESPACE_ID_BYTES,
)
from kvpool_client._common.protocol.identifiers import Key, PackedKeys
from kvpool_client._proto import kvpool_pb2 as pb


def pack_keys(keys: Iterable[Key]) -> PackedKeys:
    """Join the keys of one call. A key that is not KEY_BYTES long is hashed to that length."""
    if isinstance(keys, bytes | str):
        raise TypeError("keys must be a list of keys; for one key, write [key]")
    batch = keys if type(keys) is list else list(itertools.islice(keys, MAX_BATCH_KEYS + 1))
    if len(batch) > MAX_BATCH_KEYS:
        raise ValueError(f"a call takes at most {MAX_BATCH_KEYS} keys; split this one")
    return PackedKeys(_native.pack_keys(batch, MAX_USER_KEY_BYTES))


def make_namespace(fields: Mapping[str, str]) -> pb.Namespace:
    """Return the namespace that has these fields. Its id is their digest, in any order."""
    digest = hashlib.sha256(json.dumps(dict(fields), sort_keys=True).encode()).digest()
    return pb.Namespace(id=digest[:NAMESPACE_ID_BYTES], fields=fields)
