"""Writes captured requests as a trace in Mooncake's format, with anonymous ids for their keys."""

import functools
import gzip
import hashlib
import json
import lzma
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from kvpool_client._common.errors import ConfigError
from kvpool_server.capture.requests import CapturedRequest
from kvpool_server.replay.trace import CAPTURE_KEY

# The fastest levels, since a capture must keep up with the pool and its ids are random.
_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": functools.partial(gzip.open, compresslevel=1),
    ".xz": functools.partial(lzma.open, preset=0),
}
_ID_BITS = 53  # So that a tool that reads JSON numbers as doubles keeps them.


class TraceWriter:
    """A new trace file. Its ids are hashes under a secret that is never stored."""

    def __init__(self, path: Path) -> None:
        try:
            if path.is_file() and path.stat().st_size:
                raise ConfigError(f"{path} exists already. Remove it, or give another name.")
            self._file: TextIO = _OPENERS.get(path.suffix.lower(), open)(path, "wt")
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None
        self._secret = secrets.token_bytes(32)
        self.requests = 0

    def write(self, request: CapturedRequest) -> None:
        ids, blocks, block_tokens = (
            self._ids_of(request),
            request.prompt_blocks,
            request.block_tokens,
        )
        # The format needs an id for each full block, but an engine does not look up all of them.
        partial_tokens = min(
            max(0, request.prompt_tokens - blocks * block_tokens), block_tokens - 1
        )
        line = {
            "timestamp": request.time_ms,
            "input_length": blocks * block_tokens + partial_tokens,
            "output_length": max(0, (len(ids) - blocks) * block_tokens - partial_tokens),
            "hash_ids": ids[:blocks],
            CAPTURE_KEY: {
                "is_engine": request.is_engine,
                "block_tokens": block_tokens,
                "block_bytes": request.block_bytes,
                "held_tokens": request.held_tokens,
                "found_blocks": request.found_blocks,
                "stored_blocks": request.stored_blocks,
                "output_ids": ids[blocks:],
            },
        }
        self._file.write(json.dumps(line, separators=(",", ":")) + "\n")
        self.requests += 1

    def close(self) -> None:
        self._file.close()

    def _ids_of(self, request: CapturedRequest) -> list[int]:
        _, namespace_id = request.scope
        start = hashlib.blake2b(namespace_id, digest_size=8, key=self._secret)
        ids = []
        for key in request.keys:
            digest = start.copy()
            digest.update(key)
            ids.append(int.from_bytes(digest.digest(), "little") >> (64 - _ID_BITS))
        return ids
