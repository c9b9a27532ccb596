"""Reads a trace in Mooncake's format: one JSON object a line, plain, gzip or xz."""

import codecs
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import MAX_BATCH_KEYS
from kvpool_server.replay.chains import TracePrompt, chain, is_chained

BLOCK_TOKENS = 512
CAPTURE_KEY = "kvpool"  # Under it, a line from `kvpool capture` has the fields of LiveDetails.
_MAX_LINE_BYTES = 16 << 20
_COUNTS = ("block_tokens", "block_bytes", "held_tokens", "found_blocks", "stored_blocks")
_OTHER_FORMATS = {
    "UTF-16 text": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "a zip archive": (b"PK\3\4",),
    "compressed with bzip2": (b"BZh",),
    "compressed with zstd": (b"\x28\xb5\x2f\xfd",),
    "a Parquet table": (b"PAR1",),
}

_Numbering = Callable[[list[int]], TracePrompt]


@dataclass(frozen=True, slots=True)
class LiveDetails:
    """What a live pool saw of a request, besides its prompt."""

    is_engine: bool  # If not, it is an agent's, and its blocks have no known number of tokens.
    block_tokens: int
    block_bytes: int  # 0 if the pool never learnt it.
    held_tokens: int  # In the engine's own cache.
    found_blocks: int  # How many leading blocks the pool had.
    stored_blocks: int  # How many leading blocks, the output's included, it had or was offered.
    output_ids: TracePrompt  # The blocks that were saved after the prompt's.


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """One line of a trace."""

    prompt: TracePrompt
    prompt_tokens: int
    block_tokens: int
    time_ms: float | None
    live: LiveDetails | None


@dataclass(frozen=True)
class Trace:
    """A trace's requests, in the order of its lines, and what a user should be told about it."""

    requests: list[TraceRequest]
    warnings: list[str]

    @property
    def prompts(self) -> list[TracePrompt]:
        return [request.prompt for request in self.requests]

    @property
    def duration_s(self) -> float | None:
        """None if a timestamp is missing, or if all are equal."""
        times = [request.time_ms for request in self.requests if request.time_ms is not None]
        if len(times) < len(self.requests):
            return None
        return (max(times) - min(times)) / 1000 or None


def read_trace(
    path: Path, block_tokens: int = BLOCK_TOKENS, on_progress: Callable[[float], None] | None = None
) -> Trace:
    """Read a whole trace. `on_progress` is given the fraction of the file read."""
    # Hash ids can be of any size, so each is replaced by a small number when it is first seen.
    numbers: defaultdict[int, int] = defaultdict(itertools.count().__next__)

    def number(ids: list[int]) -> TracePrompt:
        return np.fromiter(map(numbers.__getitem__, ids), np.uint32, len(ids))

    requests = []
    line_number = 0
    try:
        with path.open("rb") as file:
            size_bytes = path.stat().st_size
            lines = _decompressed(file)
            while True:
                line_number += 1
                if not (line := lines.readline(_MAX_LINE_BYTES)):
                    break
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    requests.append(_read_request(line, block_tokens, number))
                if on_progress and size_bytes and file.seekable():
                    on_progress(file.tell() / size_bytes)
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        where = f"{path}, line {line_number}" if line_number else f"cannot read {path}"
        raise ConfigError(f"{where}: {getattr(error, 'strerror', None) or error}") from None
    if not requests:
        raise ConfigError(f"{path} holds no requests.")
    # A captured id stands for a key of the pool, which hits wherever it comes.
    prompts = [request.prompt for request in requests if not request.live]
    if is_chained(prompts):
        return Trace(requests, [])
    chain(prompts, len(numbers))
    warning = (
        f"the hash_ids of {path} are not prefix-chained: the same id follows different blocks. A "
        "block is therefore counted as the same only where all the blocks before it are too."
    )
    return Trace(requests, [warning])


def _decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    start = file.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    for name, signatures in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            raise ValueError(f"it is {name}. Save it as JSON lines in UTF-8: plain, gzip or xz.")
    return file


def _read_request(line: bytes, block_tokens: int, number: _Numbering) -> TraceRequest:
    """A prompt's last id may stand for a partial block, which an engine never stores."""
    try:
        request = json.loads(line.decode())
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise ValueError('expected a JSON object such as {"input_length": 600, "hash_ids": [0, 1]}')
    tokens, ids = request.get("input_length"), _read_ids(request, "hash_ids")
    if type(tokens) is not int or tokens < 0:
        raise ValueError("input_length must be a whole number of tokens")
    live = _read_live(request[CAPTURE_KEY], number) if CAPTURE_KEY in request else None
    block_tokens = live.block_tokens if live else block_tokens
    count = tokens // block_tokens
    if not count <= len(ids) <= 1.5 * count + 2:
        raise ValueError(
            f"input_length {tokens} makes {count} blocks of {block_tokens} tokens, but hash_ids "
            f"has {len(ids)}. If the trace has other blocks, set --block-tokens."
        )
    if count > MAX_BATCH_KEYS:
        raise ValueError(f"a prompt has at most {MAX_BATCH_KEYS} blocks")
    time = request.get("timestamp")
    time_ms = float(time) if isinstance(time, int | float) and abs(time) < 1e30 else None
    return TraceRequest(number(ids[:count]), tokens, block_tokens, time_ms, live)


def _read_ids(fields: dict[str, Any], name: str) -> list[int]:
    ids = fields.get(name)
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise ValueError(f"{name} must be a list of integers")
    return ids


def _read_live(fields: Any, number: _Numbering) -> LiveDetails:
    if not isinstance(fields, dict):
        raise ValueError(f"{CAPTURE_KEY} must be an object, as 'kvpool capture' writes it")
    for name in _COUNTS:
        least = 1 if name == "block_tokens" else 0
        if type(fields.get(name)) is not int or not least <= fields[name] < 1 << 32:
            raise ValueError(f"{CAPTURE_KEY}.{name} must be a whole number from {least} to 2^32")
    return LiveDetails(
        is_engine=bool(fields.get("is_engine")),
        output_ids=number(_read_ids(fields, "output_ids")),
        **{name: fields[name] for name in _COUNTS},
    )
