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
from pathlib import Path

import numpy as np
import numpy.typing as npt

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import MAX_BATCH_KEYS

BLOCK_TOKENS = 512
_MAX_LINE_BYTES = 16 << 20

TracePrompt = npt.NDArray[np.uint32]  # A number for each full block of one request.


def read_trace(
    path: Path, block_tokens: int = BLOCK_TOKENS, on_progress: Callable[[float], None] | None = None
) -> list[TracePrompt]:
    """The prompts of a trace, in order. `on_progress` is given the fraction of the file read."""
    # Hash ids can be of any size, so each is replaced by a small number when it is first seen.
    numbers: defaultdict[int, int] = defaultdict(itertools.count().__next__)
    prompts = []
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
                    ids = _full_blocks(line, block_tokens)
                    prompts.append(np.fromiter(map(numbers.__getitem__, ids), np.uint32, len(ids)))
                if on_progress and size_bytes and file.seekable():
                    on_progress(file.tell() / size_bytes)
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        where = f"{path}, line {line_number}" if line_number else f"cannot read {path}"
        raise ConfigError(f"{where}: {getattr(error, 'strerror', None) or error}") from None
    if not prompts:
        raise ConfigError(f"{path} holds no requests.")
    return prompts


def _decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    start = file.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    return file


def _full_blocks(line: bytes, block_tokens: int) -> list[int]:
    """The hash ids of the full blocks in one line's prompt.

    The last id may stand for a partial block, which an engine never stores.
    """
    try:
        request = json.loads(line.decode())
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise ValueError('expected a JSON object such as {"input_length": 600, "hash_ids": [0, 1]}')
    tokens, ids = request.get("input_length"), request.get("hash_ids")
    if type(tokens) is not int or tokens < 0:
        raise ValueError("input_length must be a whole number of tokens")
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise ValueError("hash_ids must be a list of integers")
    count = tokens // block_tokens
    if not count <= len(ids) <= 1.5 * count + 2:
        raise ValueError(
            f"input_length {tokens} makes {count} blocks of {block_tokens} tokens, but hash_ids "
            f"has {len(ids)}. If the trace has other blocks, set --block-tokens."
        )
    if count > MAX_BATCH_KEYS:
        raise ValueError(f"a prompt has at most {MAX_BATCH_KEYS} blocks")
    return ids[:count]
