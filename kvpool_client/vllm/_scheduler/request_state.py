"""The scheduler side's state for one request."""

from dataclasses import dataclass
from typing import Any

from kvpool_client._common.protocol.constants import MAX_BATCH_KEYS, REPORT_KEY
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._engine.async_master_client import PendingCall
from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._namespace.media import first_untrusted_token
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._scheduler.reports import Report


@dataclass(eq=False, slots=True)
class RequestState:
    request: Any
    report: Report
    salt: bytes
    usable_tokens: int  # Nothing past here is loaded or saved.
    saved_tokens: int  # Nothing past here is saved.
    # The two halves of a hand-over, which is neither dropped nor skipped for speed.
    hands_over: bool
    takes_over: bool

    lookup: PendingCall | None = None  # The latest that was sent.
    answer: PendingCall | None = None  # The latest that came back.
    asked_at: float = 0.0
    asked_in_step: int = 0
    held_tokens: int = 0  # In the engine's own cache, when it last asked.
    verdict: str | None = None  # The counter that explains why that got no hit.
    counted: bool = False
    has_tried_load: bool = False  # Since it last ran, so that a failing load is not repeated.
    has_kv: bool = False  # Whether its blocks hold `num_computed_tokens` of real KV.
    offered_tokens: int = 0
    prefill: tuple[float, int] | None = None  # When it began, and its tokens.
    saving_until: float = 0.0  # Once preempted, how long its lookup may wait for its own saves.

    def keys(self, hashes: list[bytes]) -> bytes:
        return pack_keys([h + self.salt for h in hashes] if self.salt else hashes)

    def awaits_own_saves(self, now: float) -> bool:
        return now < self.saving_until and self.report.open_offers > 0

    def bar(self) -> None:
        """Neither load nor save any more of it."""
        self.usable_tokens = self.saved_tokens = 0


def track(
    request: Any, salt: bytes, config: Any, options: Options, hash_tokens: int
) -> RequestState:
    usable = MAX_BATCH_KEYS * hash_tokens
    if (untrusted := first_untrusted_token(request, config, options.trust_mm_uuids)) is not None:
        usable = min(usable, max(0, untrusted - versions.hash_lookahead_tokens(config)))
    # A streaming session rewrites its own tail.
    if request.resumable or versions.shifts_positions(request, config):
        usable = 0
    saved = usable
    if options.role == "kv_consumer" and not options.save_decode_cache:
        saved = 0
    elif options.save_decode_cache is False:
        saved = min(usable, request.num_prompt_tokens)
    is_marked = REPORT_KEY in (request.kv_transfer_params or {})
    return RequestState(
        *(request, Report(request.request_id), salt, usable, saved),
        hands_over=is_marked or options.role == "kv_producer",
        takes_over=is_marked or options.role == "kv_consumer",
    )
