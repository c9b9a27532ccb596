"""Any message of the contract from a fuzzer's bytes. Most are nearly right, so as to get far."""

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from kvpool_client._common.protocol.constants import RECORD, TICKET

_SIZES = (64, 1000, 4096, 8192, 20_000)
_USUAL = {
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
    def __init__(self, source):
        self._source, self._count, self._keys = source, 2, _key(0) + _key(1)
        self.tickets = []  # Those that the master has given.

    def pick(self, choices):
        return choices[self._source.ConsumeIntInRange(0, len(choices) - 1)]

    def is_odd(self):
        return self._source.ConsumeUInt(1) == 0xA5

    def fill(self, message):
        chosen = [self.pick(oneof.fields) for oneof in message.DESCRIPTOR.oneofs]
        for field in message.DESCRIPTOR.fields:
            if field.containing_oneof and (field not in chosen or self.is_odd()):
                continue
            held = getattr(message, field.name)
            if field.message_type and field.message_type.GetOptions().map_entry:
                held.update({self.pick(_WORDS): self.pick(_WORDS) for _ in self._few()})
            elif hasattr(held, "add"):
                for _ in self._few():
                    self.fill(held.add())
            elif hasattr(held, "extend"):
                held.extend([self._value(field) for _ in self._few()])
            elif field.message_type:
                held.SetInParent()
                self.fill(held)
            else:
                setattr(message, field.name, self._value(field))
        return message

    def _few(self):
        return range(self.pick((1, 0, 2, 3)))

    def _number(self, usual, size=8):
        return self._source.ConsumeUInt(size) if self.is_odd() else self.pick(usual)

    def _value(self, field):
        if field.type == Field.TYPE_BYTES:
            return (
                self._source.ConsumeBytes(self.pick(range(200)))
                if self.is_odd()
                else self._bytes(field.name)
            )
        if field.type == Field.TYPE_STRING:
            return self.pick(_WORDS if self.is_odd() else _USUAL.get(field.name, _WORDS))
        if field.type == Field.TYPE_BOOL:
            return self.pick(
                (field.name == "inventory_ends",) * 3 + (field.name != "inventory_ends",)
            )
        if field.type in (Field.TYPE_DOUBLE, Field.TYPE_FLOAT):
            return self._source.ConsumeFloat()
        size = (
            8
            if field.cpp_type == Field.CPPTYPE_UINT64
            else 4
            if field.cpp_type == Field.CPPTYPE_UINT32
            else 3
        )
        return self._number(_USUAL.get(field.name, range(6)), size)

    def _bytes(self, name):
        rows = range(self._count)
        match name:
            case "keys":
                if self.pick((False, True)):  # Or the last ones again, as a commit has.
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
        records = np.zeros(count := self.pick((1, 1, 2, 3)), RECORD)
        records["key"], records["parent"] = (np.void(_key(self.pick(range(12)))) for _ in "kp")
        records["write_id"], records["has_parent"] = self._number((1, 2, 0)), self.pick((1, 0))
        records["size"] = self._number((4096 * count, 4096 * count - 100), 4)
        for index, record in enumerate(records):
            record["offset"] = self._number(range(0, 70_000, 4096))
            record["extent_bytes"] = self._number((4096, 4096, 4032), 4)
            record["extent"], record["extents"] = (
                self._number((index,), 2),
                self._number((count,), 2),
            )
        return records.tobytes()


def _key(number):
    return bytes([number % 12]) * 32
