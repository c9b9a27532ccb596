"""Builds any message of kvpool.proto from a fuzzer's bytes.

Most of the messages are valid or nearly so, so that they get past the master's first checks.
"""

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from kvpool_client._common.protocol.constants import RECORD, TICKET

_SIZES = (64, 1000, 4096, 8192, 20_000)
_USUAL_VALUES = {
    "protocol_version": (1,),
    "capacity_bytes": (32768, 65536, 4096, 1 << 50),
    "port": (1,),
    "protocol": ("tcp",),
    "lease_ms": (1000, 1, 600_000),
    "hash_bytes": (32, 1),
    "path": ("shm", "disk"),
    "direction": ("put", "get"),
}
_WORDS = ("a", "b", "", "1MB", "1e99GB", "weights", "name", 'a"\n{}', "\0", "é" * 600)


class Maker:
    """A builder of messages, whose every choice is made by the fuzzer's next bytes."""

    def __init__(self, source):
        self._source = source
        self._keys = _key(0) + _key(1)  # The last keys that a message was given.
        self._count = 2  # How many those are.
        self.tickets = []  # Those that the master has given.

    def pick(self, choices):
        return choices[self._source.ConsumeIntInRange(0, len(choices) - 1)]

    def should_misbehave(self):
        """True once in a while, when an arbitrary value should replace a plausible one."""
        return self._source.ConsumeUInt(1) == 0xA5

    def fill(self, message):
        """Set every field of a message, and return it."""
        chosen = [self.pick(oneof.fields) for oneof in message.DESCRIPTOR.oneofs]
        for field in message.DESCRIPTOR.fields:
            if field.containing_oneof and (field not in chosen or self.should_misbehave()):
                continue
            current = getattr(message, field.name)
            if field.message_type and field.message_type.GetOptions().map_entry:
                current.update({self.pick(_WORDS): self.pick(_WORDS) for _ in self._few_times()})
            elif hasattr(current, "add"):
                for _ in self._few_times():
                    self.fill(current.add())
            elif hasattr(current, "extend"):
                current.extend([self._value(field) for _ in self._few_times()])
            elif field.message_type:
                current.SetInParent()
                self.fill(current)
            else:
                setattr(message, field.name, self._value(field))
        return message

    def _few_times(self):
        return range(self.pick((1, 0, 2, 3)))

    def _number(self, usual, size=8):
        return self._source.ConsumeUInt(size) if self.should_misbehave() else self.pick(usual)

    def _value(self, field):
        if field.type == Field.TYPE_BYTES:
            if self.should_misbehave():
                return self._source.ConsumeBytes(self.pick(range(200)))
            return self._bytes(field.name)
        if field.type == Field.TYPE_STRING:
            return self.pick(
                _WORDS if self.should_misbehave() else _USUAL_VALUES.get(field.name, _WORDS)
            )
        if field.type == Field.TYPE_BOOL:
            usual = field.name == "inventory_ends"
            return self.pick((usual, usual, usual, not usual))
        if field.type in (Field.TYPE_DOUBLE, Field.TYPE_FLOAT):
            return self._source.ConsumeFloat()
        size = {Field.CPPTYPE_UINT64: 8, Field.CPPTYPE_UINT32: 4}.get(field.cpp_type, 3)
        return self._number(_USUAL_VALUES.get(field.name, range(6)), size)

    def _bytes(self, name):
        """A plausible value for a packed field, with an element for each of the last keys."""
        rows = range(self._count)
        match name:
            case "keys":
                if self.pick((False, True)):  # Otherwise the last ones again, as in a commit.
                    self._count, first = self.pick(range(6)), self.pick(range(12))
                    step = self.pick((1, 1, 0, -1))
                    self._keys = b"".join(_key(first + step * i) for i in range(self._count))
                return self._keys
            case "parent":
                return self.pick((b"", _key(self.pick(range(12)))))
            case "sizes":
                return np.array([self._number(_SIZES, 4) for _ in rows], "<u4").tobytes()
            case "written":
                return bytes(self.pick((1, 1, 0)) for _ in rows)
            case "write_ids" | "tickets":
                known = self.pick(self.tickets[:-4:-1] or [b""]).ljust(24 * self._count, b"\0")
                tickets = np.frombuffer(known, TICKET)[: self._count]
                return (tickets if name == "tickets" else tickets["write_id"]).tobytes()
            case "inventory" | "records":
                return b"".join(self._block() for _ in range(self.pick(range(6))))
        return bytes([self.pick((0,) * 7 + (1,))]) * 16 if name.endswith(("id", "ids")) else b""

    def _block(self):
        """The inventory records of one block."""
        count = self.pick((1, 1, 2, 3))
        records = np.zeros(count, RECORD)
        records["key"] = np.void(_key(self.pick(range(12))))
        records["parent"] = np.void(_key(self.pick(range(12))))
        records["write_id"] = self._number((1, 2, 0))
        records["has_parent"] = self.pick((1, 0, 2, 3))
        records["size"] = self._number((4096 * count, 4096 * count - 100), 4)
        for index, record in enumerate(records):
            record["offset"] = self._number(range(0, 70_000, 4096))
            record["extent_bytes"] = self._number((4096, 4096, 4032), 4)
            record["extent"] = self._number((index,), 2)
            record["extents"] = self._number((count,), 2)
        return records.tobytes()


def _key(number):
    return bytes([number % 12]) * 32
