"""Reads a value of --engine or --prefill: one engine's URL, a name in DNS, or a file of URLs."""

import asyncio
import codecs
import logging
import re
import socket
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from yarl import URL

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address

logger = logging.getLogger(__name__)

_DNS_INTERVAL_S = 2.0
_FILE_INTERVAL_S = 0.5
_MAX_FILE_BYTES = 1 << 20
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)
_COMMENT = re.compile(r"(^|\s)#.*")


class EngineSource:
    """Where the router learns of some engines. This base class is a fixed list."""

    def __init__(self, name: str, urls: list[str]) -> None:
        self.name = name
        self.urls = urls
        self.has_answered = asyncio.Event()  # Set once `urls` has its first value.
        self._last_warning = ""

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Keep `urls` current until cancelled, and call `on_change` when it may have changed."""
        self.has_answered.set()

    def _warn_once(self, message: str) -> None:
        if message and message != self._last_warning:
            logger.warning("%s", message)
        self._last_warning = message


class DnsSource(EngineSource):
    """An engine at each address of a name, such as that of a headless Service in Kubernetes."""

    def __init__(self, url: str) -> None:
        super().__init__(f"dns+{url}", [])
        self._url = urlsplit(url)

    async def follow(self, on_change: Callable[[], None]) -> None:
        while True:
            try:
                self.urls = await self._resolve()
                self._warn_once("")
            except OSError as error:
                if error.errno in _NO_SUCH_NAME:
                    self.urls = []
                    self._warn_once(f"{self.name} has no address. Start an engine, or correct it.")
                else:
                    self._warn_once(f"cannot resolve {self.name}, so its engines stay: {error}")
            on_change()
            self.has_answered.set()
            await asyncio.sleep(_DNS_INTERVAL_S)

    async def _resolve(self) -> list[str]:
        port = self._url.port or 80
        loop = asyncio.get_running_loop()
        rows = await loop.getaddrinfo(self._url.hostname, port, type=socket.SOCK_STREAM)
        # An engine with an address in each family must not count as two.
        rows = [row for row in rows if row[0] == socket.AF_INET] or rows
        hosts = sorted({str(row[4][0]) for row in rows})
        return [f"http://{Address(host, port)}{self._url.path}" for host in hosts]


class FileSource(EngineSource):
    """The engines in a text file, with one URL on each line. Raises ConfigError if it is bad."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(f"file:{path}", self._parse(self._read()))

    async def follow(self, on_change: Callable[[], None]) -> None:
        self.has_answered.set()
        previous = None
        while True:
            await asyncio.sleep(_FILE_INTERVAL_S)
            try:
                text = await asyncio.to_thread(self._read)
                if text == previous:  # Otherwise it may still be half written.
                    self._update(text)
                    on_change()
                previous = text
            except ConfigError as error:
                self._warn_once(f"{error} Until then, the file's earlier engines stay.")

    def _update(self, text: str) -> None:
        if self.urls and not text.strip():  # As after `command > file`, if the command fails.
            raise ConfigError(f"{self._path} is empty. To list no engine, write only a # comment.")
        self.urls = self._parse(text)
        self._warn_once("")

    def _read(self) -> str:
        try:
            if self._path.exists() and not self._path.is_file():  # Reading a pipe could block.
                raise ValueError("it is not a regular file")
            with self._path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
            if len(data) > _MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot read the engines in {self._path}: {error}. "
                "Make it a text file with one URL on each line."
            ) from None
        is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf_16 else "utf-8-sig", errors="replace")

    def _parse(self, text: str) -> list[str]:
        lines = (_COMMENT.sub("", line).strip() for line in text.splitlines())
        return [
            _read_url(line, f"{line[:100]!r}, on line {number} of {self._path},")
            for number, line in enumerate(lines, 1)
            if line
        ]


def read_source(flag: str, text: str) -> EngineSource:
    """Raises ConfigError if `text`, the value of `flag`, names no engines."""
    label = f"{flag}={text!r}"
    if text.startswith("file:"):
        return FileSource(Path(text.removeprefix("file:").removeprefix("//")))
    if text.startswith("dns+https:"):
        raise ConfigError(
            f"{label} cannot work, since the engines are called by address and their certificates "
            "have names. Write dns+http://NAME:PORT, or list their URLs in a file."
        )
    url = _read_url(text.removeprefix("dns+"), label, ", dns+http://NAME:PORT or file:PATH")
    return DnsSource(url) if text.startswith("dns+") else EngineSource(url, [url])


def _read_url(text: str, label: str, other_forms: str = "") -> str:
    """Validate an engine's URL, and return it without a final "/" or "/v1"."""
    try:
        url = urlsplit(text)
        is_plain = url.port != 0 and not (url.query or url.fragment or "@" in url.netloc)
        is_whole = text.isprintable() and " " not in text.strip() and not url.netloc.endswith(":")
        has_host = re.fullmatch(r"[\w.:%-]+", url.hostname or "")
        if url.scheme in ("http", "https") and has_host and is_plain and is_whole:
            has_host[0].encode("idna")  # An invalid name then fails now, not in every request.
            normal = url.geturl().rstrip("/ ").removesuffix("/v1")
            URL(normal)
            return normal
    except ValueError:
        pass
    raise ConfigError(f"{label} is not an engine's URL. Write http://HOST:PORT{other_forms}.")
