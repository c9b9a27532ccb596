"""Writes an engine's values as text for a namespace's fields, the same in every process."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any

from kvpool_client._engine.fingerprint import short_digest

_MAX_LENGTH = 400


def fields_of(owner: Any) -> dict[str, Any]:
    """An object's dataclass fields, and any other attribute that was set on it."""
    declared = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    names = {*(field.name for field in declared), *getattr(owner, "__dict__", ())}
    return {
        name: getattr(owner, name, None)
        for name in names
        if not isinstance(getattr(type(owner), name, None), functools.cached_property)
    }


def listed(values: Mapping[str, Any]) -> str:
    """Such as "a=1 b='x'". The end of a long list is replaced by a digest of all of it."""
    text = " ".join(f"{name}={_text(values[name])}" for name in sorted(values))
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}... {short_digest(text)}"


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type):
        return class_name(value)
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({listed(fields_of(value))})"
    if isinstance(value, Mapping):
        return _text({(key, _text(item)) for key, item in value.items()})
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if hasattr(value, "tolist"):  # The repr of a long array leaves out its middle.
        return _text(value.tolist())
    return repr(value)
