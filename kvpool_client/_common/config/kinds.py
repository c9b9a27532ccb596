"""The kinds of value that a setting can have, and how each is read from what a user wrote."""

import contextlib
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvpool_client._common.config.paths import local_path, split_folders
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import parse_address, parse_addresses

_MAX_TEXT_BYTES = 1024
_MAX_LONG_TEXT_BYTES = 16384
_MAX_NODE_NAME_LENGTH = 320  # A host name of the greatest length, and a suffix.
_MAX_SHARE = 0.9  # Puts need the rest.
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class SettingKind:
    """The type of a setting's value, such as an address or a duration."""

    metavar: str  # What --help shows in place of the value.
    # Takes the name by which the user gave the setting, and the value as given. Returns the value
    # in its normal form, or raises ConfigError.
    read: Callable[[str, Any], Any]


def _invalid(label: str, value: object, rule: str) -> ConfigError:
    return ConfigError(f"{label}={repr(value)[:200]} {rule}.")


def _text(label: str, value: object, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    if isinstance(value, str | int) and not isinstance(value, bool):
        with contextlib.suppress(UnicodeError):
            if len(str(value).encode()) <= max_bytes and "\0" not in str(value):
                return str(value)
    raise _invalid(label, value, f"must be a string of at most {max_bytes} bytes of UTF-8")


def _secret(label: str, value: object) -> str:
    try:
        return _text(label, value)
    except ConfigError:  # Its message has the value.
        raise ConfigError(f"{label} must be text of at most {_MAX_TEXT_BYTES} bytes.") from None


def _namespace(label: str, value: object) -> str:
    if not isinstance(value, str):
        raise _invalid(label, value, "must be a string")
    return value


def _tenant(label: str, value: object) -> str:
    tenant = _text(label, value)
    return "" if tenant == "default" else tenant  # Mooncake's name for no tenant.


def _path(label: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    text = _text(label, path, _MAX_LONG_TEXT_BYTES)
    try:
        return local_path(text)
    except ValueError as error:
        raise _invalid(label, value, str(error)) from None


def _folder(label: str, value: object) -> str:
    folder = _path(label, value)
    if re.search(r",\s*(/|file:)", folder) and not os.path.isdir(folder):
        raise _invalid(label, value, "is a list. Give one folder")
    return folder


def _folders(label: str, value: object) -> str:
    """Read a list of folders, or comma-separated text, as comma-separated text."""
    if isinstance(value, list | tuple):
        items = list(value)
    else:
        items = split_folders(_text(label, value, _MAX_LONG_TEXT_BYTES))
    folders = [_path(label, item) for item in items]
    if split_folders(",".join(folders)) != folders or re.search(r"[;:]\s*/", ",".join(folders)):
        raise _invalid(label, value, "must have commas between its folders, and none within one")
    return ",".join(folders)


def _node_name(label: str, value: object) -> str:
    name = _text(label, value).strip()
    if not (name.isprintable() and re.fullmatch(rf"\S{{1,{_MAX_NODE_NAME_LENGTH}}}", name)):
        raise _invalid(label, value, f"must be 1 to {_MAX_NODE_NAME_LENGTH} characters, no spaces")
    return name


def _comma_list(label: str, value: object) -> str:
    """Read a list, or comma-separated text, as comma-separated text with no empty items."""
    items = value if isinstance(value, list | tuple) else [value]
    text = ",".join(_text(label, item, _MAX_LONG_TEXT_BYTES) for item in items)
    return ",".join(filter(None, map(str.strip, text.split(","))))


def _nics(label: str, value: object) -> str:
    names = _comma_list(label, value)
    if names == "auto-discovery":  # Mooncake's name for every NIC.
        return ""
    if names.startswith("{") or names.endswith(".json"):  # SGLang's map from GPUs to NICs.
        raise _invalid(
            label, value, "is not a list of NICs. For each GPU's, use device_name_per_gpu"
        )
    if re.match("(npu|cuda):", names, re.I):  # The protocol says whether it takes such a device.
        return names
    if names and not all(re.fullmatch(r"[\w.-]+", name) for name in names.split(",")):
        raise _invalid(label, value, "must be NICs' names with commas between, as in mlx5_0,mlx5_1")
    return names


def _nic_list(label: str, value: object) -> list[str]:
    if isinstance(value, str) and "," in value:  # A variable cannot hold a list.
        value = value.split(",")
    if not (isinstance(value, list) and all(isinstance(n, str) and n.strip() for n in value)):
        raise _invalid(label, value, "must be a list of NIC names, one for each GPU of the host")
    return [_nics(label, name) for name in value]


def _addresses(label: str, value: object) -> str:
    text = _comma_list(label, value)
    if text.startswith(("etcd://", "redis://", "k8s://")):
        raise _invalid(label, value, "is not a master. List the masters, as HOST:PORT,HOST:PORT")
    # gRPC's tools and LMCache write a master's address as a URL.
    text = re.sub(r"(?<![^,])(?:grpc|mooncakestore)://([^,/]*)/?(?![^,])", r"\1", text)
    return ",".join(map(str, parse_addresses(label, text)))


def _host(label: str, value: object) -> str:
    host = _text(label, value).strip()
    has_port = re.fullmatch(r"([^:]*|\[.*\]):\d*", host)
    if has_port or re.search(r"[/\s,;$]", host):
        raise _invalid(label, value, "must be a host alone. A port goes in --data-listen")
    return host.strip("[]")


def _boolean(label: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise _invalid(label, value, "must be true or false")
    return _BOOLEANS[word]


def _number(label: str, value: object) -> int:
    text = str(value)
    if not re.fullmatch(r"\s*[0-9]{1,10}\s*", text) or int(text) >= (1 << 32) - 1:
        raise _invalid(label, value, "must be a whole number, 0 or more")
    return int(text)


def _minor_version(label: str, value: object) -> str:
    # JSON reads 0.30 as the number 0.3. From 1.0 on, a number cannot tell 1.1 from 1.10.
    if isinstance(value, float) and 0 < value < 1 and round(value, 2) == value:
        value = f"{value:.2f}"
    pattern = r"(0\.[1-9][0-9]{1,2}|[1-9][0-9]?\.(0|[1-9][0-9]{0,2}))?"
    if not (isinstance(value, str) and re.fullmatch(pattern, value.strip())):
        raise _invalid(label, value, 'must be a minor version in quotes, such as "0.30" or "0.32"')
    return value.strip()


def _seconds(rule: str, is_allowed: Callable[[float], bool]) -> SettingKind:
    """Make a kind for a number of seconds. `rule` puts `is_allowed` into words, for the error."""

    def read(label: str, value: object) -> float:
        if isinstance(value, str | numbers.Real):
            with contextlib.suppress(ValueError):
                seconds = float(str(value).strip().removesuffix("s"))
                if is_allowed(seconds):
                    return seconds
        raise _invalid(label, value, f"must be a number of seconds{rule}")

    return SettingKind("SECONDS", read)


def _share(label: str, value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(str(value))) <= _MAX_SHARE:
            return share
    raise _invalid(label, value, f"must be a number from 0 to {_MAX_SHARE}, such as 0.25")


def choice(*words: str) -> SettingKind:
    """Make a kind whose value is one of these words, in any letter case."""

    def read(label: str, value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise _invalid(label, value, f"is not one of {', '.join(words)}")
        return word

    return SettingKind("|".join(words), read)


ADDRESS = SettingKind("H:P", lambda label, value: str(parse_address(label, value)))
ADDRESSES = SettingKind("H:P", _addresses)
BOOLEAN = SettingKind("true|false", _boolean)
DURATION = _seconds(", from 0 to 86400", lambda seconds: 0 <= seconds <= 86400)
FILE = SettingKind("FILE", _path)
FOLDER = SettingKind("DIR", _folder)
FOLDERS = SettingKind("DIR", _folders)
HOST = SettingKind("HOST", _host)
LIFETIME = _seconds(", from 0 to 366 days", lambda seconds: 0 <= seconds <= 366 * 86400)
LIST = SettingKind("LIST", _comma_list)
MINOR_VERSION = SettingKind("VERSION", _minor_version)
NAME = SettingKind("NAME", _text)
NAMESPACE = SettingKind("NAME", _namespace)
NICS = SettingKind("NICS", _nics)
NIC_LIST = SettingKind("NICS", _nic_list)
NODE_NAME = SettingKind("NAME", _node_name)
NUMBER = SettingKind("N", _number)
SECRET = SettingKind("SECRET", _secret)  # It has no flag, and is never shown or altered.
SHARE = SettingKind("SHARE", _share)
SIZE = SettingKind("SIZE", lambda _, value: str(value))  # The server parses it.
TENANT = SettingKind("NAME", _tenant)
TIMEOUT = _seconds(" above 0, up to 3600", lambda seconds: 0 < seconds <= 3600)
