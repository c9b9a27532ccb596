"""The kinds of bytes that identify things, as types that mypy keeps apart."""

from typing import NewType

Key = bytes | str
"""A block's name as a caller gives it, of any length up to MAX_USER_KEY_BYTES."""

PackedKeys = NewType("PackedKeys", bytes)
"""Keys as the master takes them: KEY_BYTES for each, one after another."""

NamespaceId = NewType("NamespaceId", bytes)
"""The digest of a namespace's fields, NAMESPACE_ID_BYTES long."""

BlockHash = NewType("BlockHash", bytes)
"""An engine's hash of a block's tokens and of all before them. A connector makes a key from it."""
