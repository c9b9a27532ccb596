"""The settings that an agent and the vLLM connector share."""

import os
from dataclasses import dataclass
from typing import Any

from kvpool_client._address import Address, parse_addresses
from kvpool_client._contract import DEFAULT_MASTER
from kvpool_client._errors import ConfigError
from kvpool_client._tls import File, Tls

PROTOCOLS = ("tcp", "rdma", "ascend", "engine-tcp")
Size = int | float | str

_FLAGS = ("shared_memory", "save_decode_cache", "trust_mm_uuids")
_SECONDS = ("timeout_s", "lookup_timeout_s")
_TEXTS: tuple[str, ...] = ("socket_dir", "device_name", "weights_id", "tenant_id", "cache_prefix")
_TEXTS += ("tls_ca", "tls_cert", "tls_key")
_MAX_TEXT = 1024


def check_seconds(setting: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 3600:
        raise ConfigError(f"{setting}={value!r} must be a number of seconds above 0, up to 3600.")


def read_setting(name: str, value: Any) -> Any:
    """Flags and numbers often arrive as strings, and names as numbers."""
    if name in _FLAGS:
        word = str(value).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise ConfigError(f"{name}={value!r} must be true or false.")
        return word in ("true", "1")
    if name in _SECONDS and isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return value
    if name in _TEXTS:
        if not isinstance(value, str | int) or len(str(value).encode()) > _MAX_TEXT:
            raise ConfigError(f"{name} must be a string of at most {_MAX_TEXT} bytes.")
        return str(value)
    return value


@dataclass(frozen=True)
class Settings:
    master: str = DEFAULT_MASTER
    timeout_s: float = 2.0
    shared_memory: bool = True
    socket_dir: str | os.PathLike[str] | None = None
    protocol: str | None = None
    device_name: str = ""
    global_segment_size: Size | None = None
    local_buffer_size: Size | None = None
    tls_ca: File | None = None
    tls_cert: File | None = None
    tls_key: File | None = None

    def __post_init__(self) -> None:
        self.masters()
        self.tls.check()
        check_seconds("timeout_s", self.timeout_s)
        if self.protocol not in (None, *PROTOCOLS):
            raise ConfigError(f"protocol={self.protocol!r} is not one of {', '.join(PROTOCOLS)}.")

    @property
    def tls(self) -> Tls:
        return Tls(self.tls_ca, self.tls_cert, self.tls_key)

    def masters(self) -> list[Address]:
        return parse_addresses("master", self.master)

    def typed_sizes(self) -> dict[str, str]:
        """The sizes as typed, for the master to parse."""
        sizes = {
            "global_segment_size": self.global_segment_size,
            "local_buffer_size": self.local_buffer_size,
        }
        return {name: str(size) for name, size in sizes.items() if size is not None}

    def local_socket(self, socket_path: str) -> str | None:
        """Where a node's Unix socket is for this process, or None if the node is not local."""
        if not socket_path:  # A disk.
            return None
        if self.socket_dir:
            folder = os.path.abspath(self.socket_dir)
            socket_path = os.path.join(folder, os.path.basename(socket_path))
        return socket_path if self.shared_memory and os.access(socket_path, os.W_OK) else None
