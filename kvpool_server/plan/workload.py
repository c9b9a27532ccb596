"""Converts a trace's requests to the blocks that the pool would store for one model."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from kvpool_client._common.errors import ConfigError
from kvpool_server.plan.model_cache import ModelCache
from kvpool_server.replay.chains import TracePrompt
from kvpool_server.replay.trace import Trace, TraceRequest
from kvpool_server.sizes import format_size

_MAX_BLOCK_BYTES = (1 << 32) - 4096  # What the master's table can count.
_SAME_SIZE = 0.05  # A block's checksums add less than this share to it.


@dataclass(frozen=True, slots=True)
class BlockSizes:
    """How one request's tokens are stored."""

    block_tokens: int
    block_bytes: int  # Of the layers that store every block. 0 if there are none.
    checkpoint_blocks: int = 0  # How many blocks before its position a checkpoint covers.
    checkpoint_block_bytes: int = 0


@dataclass(frozen=True, slots=True)
class SizedRequest:
    """One request, in blocks of `sizes`. LiveDetails describes the fields that they share."""

    ids: TracePrompt  # The prompt's, and then the output's.
    sizes: BlockSizes
    prompt_blocks: int
    stored_blocks: int
    found_blocks: int = 0
    held_tokens: int = 0
    needs_prefix: bool = True  # An agent's block hits even if one before it does not.


@dataclass(frozen=True)
class Workload:
    """A trace, as one model's traffic."""

    requests: list[SizedRequest]
    prompt_tokens: int
    full_block_tokens: int  # Those of the prompts' tokens that are in the trace's full blocks.
    largest_block_bytes: int
    duration_s: float | None
    warnings: list[str]


def workload_of(trace: Trace, model: ModelCache) -> Workload:
    """If the trace was captured from this model's engines, all its blocks keep their real sizes.

    Otherwise its engines' requests are sized as this model's. An agent's always keep their sizes.
    """
    captured = _captured_token_bytes(trace)
    own = {size for size in captured if _is_size_of(model, size)}
    requests = [_sized(request, model, own) for request in trace.requests]
    largest = max(max(r.sizes.block_bytes, r.sizes.checkpoint_block_bytes) for r in requests)
    if largest > _MAX_BLOCK_BYTES:
        raise ConfigError(
            f"one block of the trace would take {format_size(largest)}, and the limit is 4 GiB. "
            "Check --block-tokens."
        )
    warnings = [*trace.warnings]
    if captured and not own:
        warnings.append(
            f"the trace's engines stored {float(max(captured)):,.0f} bytes a token, but this plan "
            f"is for {float(_main_token_bytes(model)):,.0f}. If it should be for them, check the "
            "model and --kv-cache-dtype."
        )
    return Workload(
        requests,
        sum(request.prompt_tokens for request in trace.requests),
        sum(len(request.prompt) * request.block_tokens for request in trace.requests),
        largest,
        trace.duration_s,
        warnings,
    )


def was_captured_from(trace: Trace, model: ModelCache) -> bool:
    return any(_is_size_of(model, size) for size in _captured_token_bytes(trace))


def _captured_token_bytes(trace: Trace) -> set[Fraction]:
    sizes = {
        (r.live.block_bytes, r.block_tokens) for r in trace.requests if r.live and r.live.is_engine
    }
    return {Fraction(block_bytes, tokens) for block_bytes, tokens in sizes if block_bytes}


def _main_token_bytes(model: ModelCache) -> Fraction:
    """An engine's calls are captured in its group of full attention, if it has one."""
    tokens = model.window_tokens or model.block_tokens
    return model.token_bytes or Fraction(model.checkpoint_bytes, tokens)


def _is_size_of(model: ModelCache, token_bytes: Fraction) -> bool:
    return abs(token_bytes / _main_token_bytes(model) - 1) < _SAME_SIZE


def _sized(request: TraceRequest, model: ModelCache, own_sizes: set[Fraction]) -> SizedRequest:
    """`own_sizes` are the bytes a token with which this model's engines were captured."""
    live, tokens = request.live, request.block_tokens
    step = 1  # How many of the trace's blocks make one of the pool's.
    if live and live.is_engine and Fraction(live.block_bytes, tokens) in own_sizes:
        sizes = _sizes_for(model, tokens, live.block_bytes if model.token_bytes else 0)
    elif live and (not live.is_engine or (own_sizes and live.block_bytes)):
        sizes = BlockSizes(tokens, max(1, live.block_bytes))
    else:
        step = max(1, round(model.block_tokens / tokens))
        sizes = _sizes_for(model, step * tokens, math.ceil(model.token_bytes * step * tokens))
    blocks = len(request.prompt) // step
    if not live:
        return SizedRequest(request.prompt[step - 1 :: step], sizes, blocks, blocks)
    ids = np.concatenate([request.prompt, live.output_ids])[step - 1 :: step]
    return SizedRequest(
        ids,
        sizes,
        blocks,
        min(len(ids), live.stored_blocks // step),
        min(blocks, live.found_blocks // step),
        live.held_tokens,
        live.is_engine,
    )


def _sizes_for(model: ModelCache, block_tokens: int, block_bytes: int) -> BlockSizes:
    if not model.checkpoint_bytes:
        return BlockSizes(block_tokens, block_bytes)
    blocks = max(1, math.ceil(model.window_tokens / block_tokens))
    return BlockSizes(block_tokens, block_bytes, blocks, math.ceil(model.checkpoint_bytes / blocks))
