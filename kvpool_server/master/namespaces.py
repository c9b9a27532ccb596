"""Numbers the namespaces for the index, and remembers what each one stands for."""

from kvpool_client._proto import kvpool_pb2 as pb

MAX_DESCRIBED = 1024
_EMPTY = 0  # Nothing is ever stored under this number.


class Namespaces:
    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self.fields: dict[bytes, dict[str, str]] = {}  # The most recently introduced last.

    def describe(self, namespace: pb.Namespace) -> None:
        self.fields.pop(namespace.id, None)
        self.fields[namespace.id] = dict(sorted(namespace.fields.items()))
        if len(self.fields) > MAX_DESCRIBED:
            del self.fields[next(iter(self.fields))]

    def find(self, namespace_id: bytes) -> int:
        return self._numbers.get(namespace_id, _EMPTY)

    def find_or_add(self, namespace_id: bytes) -> int:
        return self._numbers.setdefault(namespace_id, len(self._numbers) + 1)
