"""How many bytes the pool stores for a model, added up from its cache specs."""

import math
from dataclasses import dataclass
from fractions import Fraction

from vllm.v1.kv_cache_interface import MambaSpec

from support.vllm import features


@dataclass(frozen=True)
class Sizes:
    """A hit of N tokens reads N times `token_bytes`, and one checkpoint. Checksums are extra."""

    token_bytes: Fraction
    checkpoint_bytes: int
    hit_alignment: int  # A hit is a multiple of this many tokens.


def sizes_of(blueprint):
    token_bytes, checkpoint_bytes, block_sizes = Fraction(0), 0, []
    for name, spec in blueprint.specs.items():
        layer, policy = blueprint.layers[name], spec
        if features.HAS_LAYER_CONFIGS:
            policy = layer.manager_config.params
            is_stored = layer.manager_cls.prefix_cacheable(layer.manager_config)
        else:
            is_stored = spec.prefix_cacheable
        if not is_stored:
            continue
        block_sizes.append(spec.block_size)
        page_bytes = spec.real_page_size_bytes  # Without its padding.
        if isinstance(spec, MambaSpec):
            checkpoint_bytes += page_bytes
        elif window := getattr(policy, "sliding_window", None):
            checkpoint_bytes += math.ceil((window - 1) / spec.block_size) * page_bytes
        else:
            token_bytes += Fraction(page_bytes, spec.block_size)
    return Sizes(token_bytes, checkpoint_bytes, math.lcm(*block_sizes))
