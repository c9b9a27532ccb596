"""The kinds of value that a setting can have, and how each is read from what a user wrote."""

import contextlib
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import parse_address, parse_addresses

_MAX_TEXT_BYTES = 1024
_MAX_LONG_TEXT_BYTES = 16384
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Kind:
    metavar: str
    read: Callable[[str, Any], Any]  # Takes the name by which the user gave it, and the value.


def _refusal(label: str, value: object, rule: str) -> ConfigError:
    return ConfigError(f"{label}={repr(value)[:200]} {rule}.")


def _text(label: str, value: object, most_bytes: int = _MAX_TEXT_BYTES) -> str:
    if isinstance(value, str | int) and not isinstance(value, bool):
        with contextlib.suppress(UnicodeError):
            if len(str(value).encode()) <= most_bytes and "\0" not in str(value):
                return str(value)
    raise _refusal(label, value, f"must be a string of at most {most_bytes} bytes of UTF-8")


def _namespace(label: str, value: object) -> str:
    if not isinstance(value, str):
        raise _refusal(label, value, "must be a string")
    return value


def _tenant(label: str, value: object) -> str:
    tenant = _text(label, value)
    return "" if tenant == "default" else tenant  # Mooncake's name for no tenant.


def _path(label: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return os.path.expanduser(_text(label, path, _MAX_LONG_TEXT_BYTES))


def _commas(label: str, value: object) -> str:
    items = value if isinstance(value, list | tuple) else [value]
    text = ",".join(_text(label, item, _MAX_LONG_TEXT_BYTES) for item in items)
    return ",".join(filter(None, map(str.strip, text.split(","))))


def _nics(label: str, value: object) -> str:
    names = _commas(label, value)
    return "" if names == "auto-discovery" else names  # Mooncake's name for all.


def _nic_list(label: str, value: object) -> list[str]:
    if isinstance(value, str) and "," in value:  # A variable cannot hold a list.
        value = value.split(",")
    if not (isinstance(value, list) and all(isinstance(n, str) and n.strip() for n in value)):
        raise _refusal(label, value, "must be a list of NIC names, one for each GPU of the host")
    return [name.strip() for name in value]


def _addresses(label: str, value: object) -> str:
    text = _commas(label, value)
    if text.startswith(("etcd://", "redis://", "k8s://")):
        raise _refusal(label, value, "is not a master. List the masters, as HOST:PORT,HOST:PORT")
    return ",".join(map(str, parse_addresses(label, text)))


def _host(label: str, value: object) -> str:
    host = _text(label, value).strip()
    if re.fullmatch(r"([^:]*|\[.*\]):\d*|.*[/\s].*", host):
        raise _refusal(label, value, "must be a host alone. A port goes in --data-listen")
    return host.strip("[]")


def _boolean(label: str, value: object) -> bool:
    if (word := str(value).strip().lower()) not in _BOOLEANS:
        raise _refusal(label, value, "must be true or false")
    return _BOOLEANS[word]


def _number(label: str, value: object) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,10}\s*", text := str(value)) or int(text) >= (1 << 32) - 1:
        raise _refusal(label, value, "must be a whole number, 0 or more")
    return int(text)


def _seconds(rule: str, allows: Callable[[float], bool]) -> Kind:
    def read(label: str, value: object) -> float:
        if isinstance(value, str | numbers.Real):
            with contextlib.suppress(ValueError):
                if allows(seconds := float(str(value).strip().removesuffix("s"))):
                    return seconds
        raise _refusal(label, value, f"must be a number of seconds{rule}")

    return Kind("SECONDS", read)


def choice(*words: str) -> Kind:
    def read(label: str, value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise _refusal(label, value, f"is not one of {', '.join(words)}")
        return word

    return Kind("|".join(words), read)


ADDRESS = Kind("H:P", lambda label, value: str(parse_address(label, value)))
ADDRESSES = Kind("H:P", _addresses)
BOOLEAN = Kind("true|false", _boolean)
DURATION = _seconds(", from 0 to 86400", lambda seconds: 0 <= seconds <= 86400)
FILE = Kind("FILE", _path)
FOLDER = Kind("DIR", _path)
HOST = Kind("HOST", _host)
LIST = Kind("LIST", _commas)
NAME = Kind("NAME", _text)
NAMESPACE = Kind("NAME", _namespace)
NICS = Kind("NICS", _nics)
NIC_LIST = Kind("NICS", _nic_list)
NUMBER = Kind("N", _number)
SIZE = Kind("SIZE", lambda _, value: str(value))  # As typed: the master owns the parser.
TENANT = Kind("NAME", _tenant)
TIMEOUT = _seconds(" above 0, up to 3600", lambda seconds: 0 < seconds <= 3600)
