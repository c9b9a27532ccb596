"""What the pool stores for a model, and the sizes of the layers that several families share."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from kvpool_server.plan.model_config import ModelSettings

_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class ModelCache:
    """A hit of N tokens reads N times `token_bytes`, and one checkpoint. Checksums are extra."""

    token_bytes: Fraction
    checkpoint_bytes: int = 0  # The windows or states of all layers, at one position.
    window_tokens: int = 0  # How many tokens a checkpoint covers. 0 if it holds states.
    block_tokens: int = _BLOCK_TOKENS  # A hit is a multiple of this.


class ValueBytes(NamedTuple):
    """The bytes of one value in attention's cache, and of one activation."""

    cache: int
    activation: int


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def attention_token_bytes(settings: ModelSettings, sizes: ValueBytes) -> int:
    """One token's keys and values in one layer of MHA or GQA."""
    heads = settings.count("num_attention_heads", "n_head")
    head_size = settings.count("head_dim", default=0, least=0)
    head_size = head_size or settings.count("hidden_size", "n_embd") // heads
    if not head_size:
        raise ValueError("it has more attention heads than its hidden_size")
    return 2 * settings.count("num_key_value_heads", default=heads) * head_size * sizes.cache


def with_windows(token_bytes: int, full_layers: int, window_layers: int, window: int) -> ModelCache:
    """A model in which each layer has `token_bytes`, and some see only `window` tokens."""
    tokens = round_up(max(1, window - 1), _BLOCK_TOKENS) if window_layers else 0
    return ModelCache(
        Fraction(full_layers * token_bytes), window_layers * tokens * token_bytes, tokens
    )


def with_states(
    token_bytes: int, full_layers: int, state_bytes: int, state_layers: int, alignment: int = 64
) -> ModelCache:
    """A model with states. vLLM makes a layer's block of attention as large as one state."""
    if not state_layers:
        return ModelCache(Fraction(full_layers * token_bytes))
    block_tokens = round_up(math.ceil(state_bytes / token_bytes), alignment)
    return ModelCache(
        Fraction(full_layers * token_bytes), state_layers * state_bytes, 0, block_tokens
    )
