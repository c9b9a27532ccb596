"""What a rank tells the scheduler side about itself."""

from dataclasses import dataclass, field

from kvpool_client._engine.block_format import LayerShare
from kvpool_client._engine.fingerprint import LiveWeights


@dataclass
class RankInfo:
    """A rank's answer to a probe: its layers and its weights. Namespaces are made from these."""

    rank: int
    layers: dict[int, list[LayerShare]] = field(default_factory=dict)  # By cache group.
    fields: dict[str, str] = field(default_factory=dict)  # Only one rank gives each field.
    fingerprint: str | None = None  # Of the model's weight files. Only rank 0 gives it.
    initial_weights: LiveWeights | None = None  # As loaded. None if they cannot be read.
    weights: LiveWeights | None = None  # As they are now.
    has_worker: bool = True  # If the connector did not find vLLM's worker, it cannot see updates.
    problem: str | None = None  # Why this rank's KV cannot be cached.
