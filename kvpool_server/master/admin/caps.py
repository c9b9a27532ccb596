"""Caps: limits on the bytes that one client or one namespace may take."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from kvpool_client._common.errors import ConfigError
from kvpool_server.sizes import parse_size

_USUAL_FIELDS = ("model", "name", "tenant_id", "cache_prefix")


@dataclass(frozen=True)
class Caps:
    """The limits that the master was started with."""

    client_bytes: int = 0  # On a client's unfinished writes. With 0, the table chooses it.
    namespace_bytes: int = 0  # On each namespace that `by_field` does not match. 0 means no cap.
    by_field: tuple[tuple[str, str, int], ...] = ()  # A field's name, its value, and the cap.
    default_ttl_s: float = 0.0  # 0 means that blocks do not expire.
    retain_share: float = 0.25

    @staticmethod
    def parse(client: int | str | None, namespaces: str | None) -> "Caps":
        """Read the values of --client-cap and --namespace-cap."""
        default_bytes = 0
        by_field = []
        for item in namespaces.split(",") if namespaces else []:
            selector, colon, size = item.rpartition(":")
            field, equals, value = selector.partition("=")
            if colon and not (equals and field.strip()):
                raise ConfigError(
                    f"--namespace-cap has {item!r}. Write SIZE for every namespace, or "
                    "FIELD=VALUE:SIZE for some, such as tenant_id=trial:20GB."
                )
            size_bytes = parse_size("--namespace-cap", size)
            if colon:
                _check_spelling(field.strip())
                by_field.append((field.strip(), value.strip(), size_bytes))
            else:
                default_bytes = size_bytes
        return Caps(parse_size("--client-cap", client or 0), default_bytes, tuple(by_field))

    def of_namespace(self, fields: Mapping[str, str]) -> int:
        """The cap in bytes of a namespace with these fields. The first match applies."""
        matches = (cap for field, value, cap in self.by_field if fields.get(field) == value)
        return next(matches, self.namespace_bytes)


def _check_spelling(field: str) -> None:
    """Refuse a likely misspelling of a usual field. Other names pass: clients choose their own."""
    for meant in difflib.get_close_matches(field.lower(), _USUAL_FIELDS, n=1, cutoff=0.75):
        if meant != field:
            raise ConfigError(f"--namespace-cap names the field {field!r}. Did you mean {meant}?")
