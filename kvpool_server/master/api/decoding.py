"""Decodes a message, unless it has so many fields that decoding it would stall the master.

An empty field takes two bytes on the wire and some hundred in memory. So the limit on a message's
bytes does not bound the work, and the limits on repeated fields can be checked only afterwards.
"""

from typing import TypeVar

from google.protobuf.message import Message

from kvpool_client._common.protocol.field_count import has_more_fields_than
from kvpool_server.validation import BadRequest

M = TypeVar("M", bound=Message)

MAX_FIELDS = 1 << 20


def decode(message_class: type[M], data: bytes) -> M:
    """Raises BadRequest or DecodeError."""
    if has_more_fields_than(MAX_FIELDS, message_class, data):
        raise BadRequest(f"a message has at most {MAX_FIELDS} fields; send several")
    return message_class.FromString(data)
