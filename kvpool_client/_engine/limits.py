"""A connector's internal limits. They are not settings: only tests give other values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectorLimits:
    """The times and sizes at which a connector gives work up, so as not to slow its engine."""

    save_grace_s: float = 0.25
    """How long a save may keep blocks from requests that need them, or hold up a pause."""
    quick_load_s: float = 0.05
    """A load that is shorter than this is never skipped, since the choice would not matter."""
    encoder_backlog_bytes: int = 256 << 20
    """Encoder outputs are not saved while this many bytes are waiting for the pool."""
    event_interval_s: float = 0.5
    """How often the KV event publisher asks the master which blocks have left the pool."""
    max_published_blocks: int = 1 << 18
    """Past this many in a cache group, the least recently saved are published as removed."""
