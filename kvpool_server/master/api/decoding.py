"""Decodes a message, unless it has so many fields that decoding it would stall the master.

An empty field takes two bytes on the wire and some hundred in memory. So the limit on a message's
bytes does not bound the work, and the limits on repeated fields can be checked only afterwards.
"""

import functools
from typing import Any, TypeVar

from google.protobuf.message import Message

from kvpool_client._native import count_fields
from kvpool_server.validation import BadRequest

M = TypeVar("M", bound=Message)

MAX_FIELDS = 1 << 20


def decode(message_class: type[M], data: bytes) -> M:
    """Raises BadRequest or DecodeError."""
    may_have_too_many = len(data) > 2 * MAX_FIELDS
    if may_have_too_many:
        types = _nested_types(message_class.DESCRIPTOR)
        if count_fields(data, types, MAX_FIELDS) > MAX_FIELDS:
            raise BadRequest(f"a message has at most {MAX_FIELDS} fields; send several")
    return message_class.FromString(data)


@functools.cache
def _nested_types(descriptor: Any) -> list[dict[int, int]]:
    """A message type and the types within it, as `count_fields` takes them."""
    descriptors, types = [descriptor], []
    for each in descriptors:  # The list grows meanwhile.
        nested = {field.number: field.message_type for field in each.fields if field.message_type}
        types.append({number: len(descriptors) + i for i, number in enumerate(nested)})
        descriptors += nested.values()
    return types
