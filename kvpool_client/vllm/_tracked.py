"""The scheduler side's state for one request."""

from dataclasses import dataclass
from typing import Any

from kvpool_client._courier import Letter
from kvpool_client._keys import pack_keys
from kvpool_client.vllm._reports import Report


@dataclass(eq=False, slots=True)
class Tracked:
    request: Any
    report: Report
    salt: bytes
    usable_tokens: int  # Nothing past here is loaded or saved.
    saved_tokens: int  # Nothing past here is saved.
    # The two halves of a hand-over, which is neither dropped nor skipped for speed.
    hands_over: bool
    takes_over: bool

    lookup: Letter | None = None  # The latest that was sent.
    answer: Letter | None = None  # The latest that came back.
    asked_at: float = 0.0
    held_tokens: int = 0  # In the engine's own cache, when it last asked.
    verdict: str | None = None  # The counter that explains why that got no hit.
    counted: bool = False
    has_tried_load: bool = False  # Since it last ran, so that a failing load is not repeated.
    has_kv: bool = False  # Whether its blocks hold `num_computed_tokens` of real KV.
    offered_tokens: int = 0
    prefill: tuple[float, int] | None = None  # When it began, and its tokens.

    def keys(self, hashes: list[bytes]) -> bytes:
        return pack_keys([h + self.salt for h in hashes] if self.salt else hashes)
