"""The scheduler side's state for one request."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvpool_client._common.protocol.constants import (
    MAX_BATCH_KEYS,
    REPORT_KEY,
)
from kvpool_client._common.protocol.identifiers import BlockHash, PackedKeys
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._engine.async_master_client import PendingCall
from kvpool_client._engine.save_report import SaveReport
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import Request, VllmConfig
from kvpool_client.vllm._namespace.media import first_untrusted_token
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._requests import ids_of, policy_of
from kvpool_client.vllm._scheduler.hit_rule import HitBounds


class Prefill(NamedTuple):
    """A prefill that is being timed for the cost model."""

    started_at_s: float
    tokens: int
    engine_tokens: int  # How many the engine had scheduled, for all requests, before it started.


@dataclass(eq=False, slots=True)
class RequestState:
    """What may be loaded and saved for a request, and how far its lookup and its saves have got."""

    request: Request
    report: SaveReport
    adapter_salt: bytes  # Added to each key. Empty without a LoRA adapter.
    hash_tokens: int  # How many tokens each of its block hashes adds.
    usable_tokens: int  # Nothing past here is loaded or saved.
    savable_tokens: int  # Nothing past here is saved.
    is_handover_source: bool  # Its saves are never dropped for speed.
    is_handover_target: bool  # Its load is never skipped for speed.
    may_save: bool  # False if its policy keeps it out of the pool.

    # The lookup.
    lookup: PendingCall | None = None  # The latest that was sent.
    finished_lookup: PendingCall | None = None  # The latest that is done.
    lookup_sent_at_s: float = 0.0
    lookup_sent_in_step: int = 0
    local_tokens: int = 0  # Those that the engine's own cache had, when vLLM last asked.
    found_tokens: int = 0  # Those after them that the pool had.
    last_window_end: int = 0  # Of its HitBounds, when vLLM last asked.
    miss_reason: Literal["failed_lookups", "skipped_loads"] | None = None  # A counter's name.
    is_counted: bool = False  # In the metrics, which count a request once.
    has_tried_load: bool = False  # Since it last ran, so that a failing load is not repeated.

    # The saves.
    has_kv: bool = False  # Whether its blocks hold `num_computed_tokens` of real KV.
    submitted_tokens: int = 0  # The blocks up to here have been submitted for saving.
    wait_for_saves_until_s: float = 0.0  # After a preemption, its lookup waits for its own saves.

    # The checkpoints, each as a number of tokens.
    checkpoints: set[int] = field(default_factory=set)  # Those that are known in advance.
    next_checkpoint: int = 0  # The next at which its answer could end.
    unsaved_tails: set[int] = field(default_factory=set)  # Only their Mamba states are submitted.

    # By namespace id, the keys of a checkpoint that it loaded and that none of its saves has named.
    unsupplied_keys: dict[bytes, dict[bytes, None]] = field(default_factory=dict)
    retention_ids: list[str] = field(default_factory=list)  # The lease ids of its cpu.retain hints.

    prefill: Prefill | None = None

    def keys(self, hashes: list[BlockHash]) -> PackedKeys:
        return pack_keys([h + self.adapter_salt for h in hashes] if self.adapter_salt else hashes)

    def loadable_tokens(self) -> int:
        return min(self.usable_tokens, versions.loadable_tokens(self.request))

    def computed_tokens(self) -> int:
        """Those that have KV. The last token of a request was sampled but never run."""
        return min(self.request.num_computed_tokens, self.request.num_tokens - 1)

    def hashed_tokens(self) -> int:
        return len(self.request.block_hashes) * self.hash_tokens

    def storable_tokens(self) -> int:
        """Those that have KV and a hash, and that may be saved."""
        return min(self.computed_tokens(), self.hashed_tokens(), self.savable_tokens)

    def settled_tokens(self) -> int:
        """Those that are hashed and whose step has ended, so that none is a draft."""
        request = self.request
        return min(request.num_computed_tokens - request.num_in_flight_tokens, self.hashed_tokens())

    def hash_after(self, tokens: int) -> BlockHash:
        """The hash of the request's first tokens."""
        return self.request.block_hashes[tokens // self.hash_tokens - 1]

    def hit_bounds(self) -> HitBounds:
        return HitBounds(self.local_tokens, self.loadable_tokens(), self.last_window_end)

    def awaits_own_saves(self, now_s: float) -> bool:
        return now_s < self.wait_for_saves_until_s and self.report.pending_blocks > 0

    def forget_lookup(self) -> None:
        self.lookup = self.finished_lookup = None

    def disable_caching(self) -> None:
        """From now on, nothing is loaded or saved for this request."""
        self.usable_tokens = self.savable_tokens = 0


def new_request_state(
    request: Request, adapter_salt: bytes, config: VllmConfig, options: Options, hash_tokens: int
) -> RequestState:
    usable_tokens = MAX_BATCH_KEYS * hash_tokens
    untrusted = first_untrusted_token(request, config, options.trust_mm_uuids)
    if untrusted is not None:
        usable_tokens = min(
            usable_tokens, max(0, untrusted - versions.hash_lookahead_tokens(config))
        )
    # Under R-SWA, a generated token has other KV than the same token would have in a prompt.
    if getattr(config.model_config, "rswa_window", None):
        usable_tokens = min(usable_tokens, request.num_prompt_tokens)
    # A resumable request, which has streaming input, rewrites its own last tokens.
    if request.resumable or versions.shifts_positions(request, config):
        usable_tokens = 0

    savable_tokens = usable_tokens
    if options.role == "kv_consumer" and not options.save_decode_cache:
        savable_tokens = 0
    elif options.save_decode_cache is False:
        savable_tokens = min(usable_tokens, request.num_prompt_tokens)

    policy = policy_of(request)
    report = SaveReport(request.request_id, *ids_of(request))
    report.policy, report.policy_error = policy.message, policy.error
    report.adapter_salt = adapter_salt
    is_marked_handover = REPORT_KEY in (request.kv_transfer_params or {})
    return RequestState(
        request,
        report,
        adapter_salt,
        hash_tokens,
        usable_tokens,
        savable_tokens if policy.may_save else 0,
        may_save=policy.may_save,
        is_handover_source=is_marked_handover or options.role == "kv_producer",
        is_handover_target=is_marked_handover or options.role == "kv_consumer",
    )
