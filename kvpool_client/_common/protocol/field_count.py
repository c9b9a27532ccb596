"""Counts the fields of a serialised message, without decoding it."""

import functools
from typing import Any

from google.protobuf.message import Message

from kvpool_client._native import count_fields


def has_more_fields_than(limit: int, message_class: type[Message], data: bytes) -> bool:
    """The fields of nested messages count too."""
    may_have_more = len(data) > 2 * limit  # A field takes at least two bytes.
    if not may_have_more:
        return False
    return count_fields(data, _nested_types(message_class.DESCRIPTOR), limit) > limit


@functools.cache
def _nested_types(descriptor: Any) -> list[dict[int, int]]:
    """A message type and the types within it, as `count_fields` takes them."""
    descriptors, types = [descriptor], []
    for each in descriptors:  # The list grows meanwhile.
        nested = {field.number: field.message_type for field in each.fields if field.message_type}
        types.append({number: len(descriptors) + i for i, number in enumerate(nested)})
        descriptors += nested.values()
    return types
