"""Limits on what one client or namespace may take."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from kvpool_client._common.errors import ConfigError
from kvpool_server.sizes import parse_size

_USUAL_FIELDS = ("model", "name", "tenant_id", "cache_prefix")


@dataclass(frozen=True)
class Caps:
    """Sizes in bytes. 0 leaves a client to the table's own rule, and a namespace with no cap."""

    client_bytes: int = 0
    namespace_bytes: int = 0
    by_field: tuple[tuple[str, str, int], ...] = ()  # A field, its value, and the cap.

    @staticmethod
    def parse(client: int | str | None, namespaces: str | None) -> "Caps":
        default, by_field = 0, []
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
                by_field.append((_checked(field.strip()), value.strip(), size_bytes))
            else:
                default = size_bytes
        return Caps(parse_size("--client-cap", client or 0), default, tuple(by_field))

    def of_namespace(self, fields: Mapping[str, str]) -> int:
        matches = (cap for field, value, cap in self.by_field if fields.get(field) == value)
        return next(matches, self.namespace_bytes)


def _checked(field: str) -> str:
    """Clients choose their own fields, so only a near miss can be told from a real one."""
    for meant in difflib.get_close_matches(field.lower(), _USUAL_FIELDS, 1, 0.75):
        if meant != field:
            raise ConfigError(f"--namespace-cap names the field {field!r}. Did you mean {meant}?")
    return field
