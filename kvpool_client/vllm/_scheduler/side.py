"""The scheduler side: follows each request, and talks to the master for the whole engine."""

import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Iterable
from typing import Any

from kvpool_client._common.protocol.constants import REPORT_KEY
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.block_format import Unsupported
from kvpool_client._vllm_compat import engine as _engine
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.watch import watch
from kvpool_client.vllm._cache_groups import read_groups
from kvpool_client.vllm._events.publisher import KVEventPublisher
from kvpool_client.vllm._metadata import ConnectorMetadata, WorkerMetadata
from kvpool_client.vllm._namespace.adapters import Adapters
from kvpool_client.vllm._namespace.media import mm_hashes
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._scheduler.context import SchedulerContext
from kvpool_client.vllm._scheduler.loads import Loads
from kvpool_client.vllm._scheduler.reports import Report
from kvpool_client.vllm._scheduler.request_state import RequestState, track
from kvpool_client.vllm._scheduler.save_specs import (
    Snapshot,
    attention_offers,
    resumed_states,
    state_offers,
)
from kvpool_client.vllm._scheduler.saves import Saves, SaveSpec
from kvpool_client.vllm._stats import PENDING, ConnectorStats

logger = logging.getLogger(__name__)

# Lookups are kept fresh for the head of the queue.
_REFRESHED_REQUESTS = 16
_REMEMBERED_REPORTS = 256


class SchedulerSide:
    def __init__(self, config: Any, options: Options, cache_manager: Any, engine: Any) -> None:
        self._config, self._options, self._engine = config, options, engine
        self._pool = cache_manager.block_pool
        self._master = MasterClient(options.settings)
        courier = AsyncMasterClient(self._master, options.lookup_timeout_s)
        self._desk = SchedulerContext(courier, config.parallel_config.world_size)
        self._loads = Loads(self._desk, options.lookup_timeout_s, versions.drops_last_block(config))
        self._saves = Saves(self._desk, self._pool, options.settings.timeout_s, self._publish)
        self._adapters = Adapters(config.cache_config.enable_prefix_caching, self._bar_adapter)
        self._tracked: dict[str, RequestState] = {}
        self._waiting: dict[str, RequestState] = {}
        self._refused: RequestState | None = None  # Was matched in this step, and got no blocks.
        self._settling: dict[str, Report] = {}  # Finished, with saves still open.
        self._settled: deque[Report] = deque(maxlen=_REMEMBERED_REPORTS)
        self._enabled, groups = True, []
        try:
            groups = read_groups(config, cache_manager)
        except Unsupported as reason:
            self._disable(reason)
        self._drops_blocks = any(group.kind != "full" for group in groups)
        self._delay_tokens = min((group.delay_tokens() for group in groups), default=1)
        self._identity = NamespaceTracker(
            config, options, groups, lambda: engine and engine.get_weight_version()
        )
        publisher = _engine.find_event_publisher()
        self._herald = publisher and KVEventPublisher(options.settings, publisher, cache_manager)
        self._drain = _engine.IdleDrain(engine, self._is_saving, options.lookup_timeout_s)
        self._drain_installed = engine is None
        watch(engine, cache_manager, self._identity, self._adapters, self._saves)

    # Scheduling.

    def add_request(self, request: Any) -> RequestState:
        if not self._drain_installed:  # The engine chooses its step function after making us.
            self._drain_installed = True
            self._drain.install()
        salt = self._adapters.load(request.lora_request)
        tracked = track(request, salt, self._config, self._options, self._pool.hash_block_size)
        self._tracked[request.request_id] = self._waiting[request.request_id] = tracked
        reports = [tracked.report.message()]
        if self._is_ready():
            self._loads.look_up(tracked, reports)
        else:
            self._desk.courier.send((), reports)
        return tracked

    def match(self, request: Any, held_tokens: int) -> int | None:
        tracked = self._tracked.get(request.request_id) or self.add_request(request)
        if not self._is_ready():
            return None if self._enabled else 0
        if not self._adapters.admit(request.lora_request):
            tracked.bar()
        tokens = self._loads.match(tracked, held_tokens)
        if tokens is not None:
            self._refused = tracked
        return tokens

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        if not (tracked := self._tracked.get(request.request_id)):
            return
        self._refused, tracked.has_kv = None, False
        self._waiting.pop(request.request_id, None)
        if self._config.cache_config.enable_prefix_caching:
            self._identity.weights.note_computing()
            if versions.shifts_positions(request, self._config):
                self._identity.weights.note_foreign_kv()
                self._identity.doubt()
        if external_tokens:
            self._loads.start(tracked, blocks.blocks, external_tokens)
        if not tracked.counted:
            tracked.counted = True
            queried = request.num_tokens - tracked.held_tokens
            self._desk.counts.update(requests=1, queried_tokens=queried, hit_tokens=external_tokens)
            self._desk.counts.update([tracked.verdict] if tracked.verdict else [])
            if self._is_ready():
                self._loads.tell_master(tracked, external_tokens)
        tracked.lookup = tracked.answer = None

    def build_step(self, output: Any) -> ConnectorMetadata:
        self._saves.poll()
        if (refused := self._refused) and self._saves.pending_blocks:
            wanted = sum(
                refused.request.num_tokens // s.group.block_tokens + 1
                for s in self._identity.shelves
            )
            if self._pool.get_num_free_blocks() < wanted:
                self._saves.make_room()
        self._refused = None
        if self._saves.pending_blocks and self._is_pausing():
            self._saves.hurry()
        for request_id in output.preempted_req_ids or ():
            if tracked := self._tracked.get(request_id):
                tracked.has_kv, tracked.prefill = False, None
                self._waiting = {request_id: tracked, **self._waiting}
        if self._enabled:
            try:
                self._identity.instruct(self._desk.step, self._has_requests_to_run)
            except Unsupported as reason:
                self._disable(reason)
        step = self._desk.take_step()  # Before the offers: their blocks are not computed yet.
        self._follow(output)
        if self._is_ready():
            for tracked in itertools.islice(self._waiting.values(), _REFRESHED_REQUESTS):
                self._loads.look_up(tracked)
        return step

    def hear(self, output: Any) -> None:
        if output.invalid_block_ids and output.invalid_block_ids - self._loads.block_ids():
            self._saves.revoke_all()  # Another connector's load failed under KV that we offered.
        news: WorkerMetadata | None = output.kv_connector_worker_meta
        for result in news.results if news else ():
            self._loads.hear(result)
            self._saves.hear(result)
        for description in news.descriptions if news else ():
            try:
                if self._enabled and self._identity.hear(description):
                    self._change_namespaces()
            except Unsupported as reason:
                self._disable(reason)
        self._saves.poll()

    def finish(self, request: Any) -> dict[str, Any] | None:
        if not (tracked := self._tracked.pop(request.request_id, None)):
            return None
        self._waiting.pop(request.request_id, None)
        self._loads.cancel(tracked)
        self._saves.poll()
        if tracked.has_kv and request.status.name != "FINISHED_ERROR":
            self._note_first_token(tracked)
            # The last token was sampled but never run, so it has no KV.
            self._offer(tracked, min(request.num_computed_tokens, request.num_tokens - 1), True)
        report = self._settling[request.request_id] = tracked.report
        report.finished = True
        report.document["mm_hashes"] = mm_hashes(request, range(request.num_tokens))
        self._publish(report, even_if_open=True)
        return {REPORT_KEY: report.document}

    # What RecomputeScheduler asks.

    def expect_victims(self) -> None:
        """A window's blocks and Mamba's states are gone by preemption, so save each at once."""
        if self._drops_blocks and self._options.save_decode_cache is None:
            self._options = dataclasses.replace(self._options, save_decode_cache=True)

    def save_victim(self, request: Any) -> None:
        """Offer what it has computed, whatever the engine's role, before its blocks are freed."""
        if (tracked := self._tracked.get(request.request_id)) and tracked.has_kv:
            usual, tracked.saved_tokens = tracked.saved_tokens, tracked.usable_tokens
            self._offer(tracked, min(request.num_computed_tokens, request.num_tokens - 1))
            tracked.saved_tokens = usual
            tracked.saving_until = self._desk.clock() + self._options.lookup_timeout_s

    def dumped_blocks_of(self, request: Any) -> list[str]:
        return self._tracked[request.request_id].report.dumped_hex()

    # What vLLM asks between steps.

    @property
    def needs_steps(self) -> bool:
        return bool(self._saves.pending_blocks) or (self._enabled and self._identity.needs_steps)

    def make_room(self) -> bool:
        return self._saves.make_room()

    def dumped_blocks(self) -> dict[str, list[str]]:
        live = (tracked.report for tracked in self._tracked.values())
        reports = (*self._settled, *self._settling.values(), *live)
        return {report.request_id: report.dumped_hex() for report in reports}

    def take_stats(self) -> ConnectorStats | None:
        if not self._desk.counts or self._drain.active:  # Those steps' outputs go nowhere.
            return None
        counts = dict(self._desk.counts)
        self._desk.counts.clear()
        return ConnectorStats({**counts, PENDING: self._saves.pending_blocks})

    def reset(self) -> None:
        """The engine may be about to discard its KV memory, or to change its weights."""
        self._saves.revoke_all()
        self._identity.doubt()

    def close(self) -> None:
        self._desk.courier.close()
        if self._herald:
            self._herald.close()

    def _follow(self, output: Any) -> None:
        """Offer the blocks that this step completes."""
        hash_tokens = self._pool.hash_block_size
        for request_id, scheduled_tokens in output.num_scheduled_tokens.items():
            if not (tracked := self._tracked.get(request_id)):
                continue
            request = tracked.request
            if not tracked.has_kv:
                self._note_start(tracked)
            elif tracked.prefill:
                self._note_first_token(tracked)
            is_generating = tracked.offered_tokens + hash_tokens > request.num_prompt_tokens
            unoffered = len(request.block_hashes) * hash_tokens - tracked.offered_tokens
            if unoffered >= (self._delay_tokens if is_generating else 1):
                self._offer(tracked, request.num_computed_tokens + scheduled_tokens)
        if block_state := output.kv_connector_block_state:
            for request_id, snapshots in block_state.boundary_state_offloads.items():
                # A request that is still loading has no state yet.
                if (tracked := self._tracked.get(request_id)) and tracked.has_kv:
                    self._offer_states(tracked, snapshots)

    def _offer_states(self, tracked: RequestState, snapshots: Iterable[Snapshot]) -> None:
        if self._enabled:
            offers = state_offers(tracked, self._identity.shelves, self._pool, snapshots)
            self._save(tracked, offers)

    def _offer(self, tracked: RequestState, computed_tokens: int, is_last: bool = False) -> None:
        hashed_tokens = len(tracked.request.block_hashes) * self._pool.hash_block_size
        tokens = range(
            tracked.offered_tokens, min(computed_tokens, hashed_tokens, tracked.saved_tokens)
        )
        # While the weights are in doubt an offer is put off, or fails if there is no later.
        if tokens and self._enabled and (self._identity.known or is_last):
            tracked.offered_tokens = tokens.stop
            offers = attention_offers(tracked, self._identity.shelves, tokens)
            self._save(tracked, offers)

    def _save(self, tracked: RequestState, offers: list[SaveSpec]) -> None:
        if self._herald:
            self._herald.follow(tracked, offers)
        self._saves.offer(tracked, offers, refuse=not self._identity.known)

    def _note_start(self, tracked: RequestState) -> None:
        request = tracked.request
        tracked.has_kv, tracked.has_tried_load = True, False
        self._offer_states(tracked, resumed_states(tracked, self._identity.shelves))
        tokens = request.num_tokens - request.num_computed_tokens
        if not request.num_output_tokens and tokens >= self._pool.hash_block_size:
            tracked.prefill = (self._desk.clock(), tokens)

    def _note_first_token(self, tracked: RequestState) -> None:
        if tracked.prefill and tracked.request.num_output_tokens:
            (started, tokens), tracked.prefill, now = tracked.prefill, None, self._desk.clock()
            self._loads.rates.prefills.add(now, tokens, now - started)

    def _publish(self, report: Report, even_if_open: bool = False) -> None:
        if self._herald:
            self._herald.settle(report)
        if not report.finished or (report.open_offers and not even_if_open):
            return
        message = report.message()
        message.local_segments[:] = [node.segment_id for node in self._master.local_nodes]
        if shelves := self._identity.shelves:
            message.namespace_id = min(shelves, key=lambda s: s.group.kind != "full").namespace.id
        self._desk.courier.send((), [message])
        if not report.open_offers:
            self._settling.pop(report.request_id, None)
            self._settled.append(report)

    def _change_namespaces(self) -> None:
        shelves = self._loads.shelves = self._identity.shelves
        self._master.describe([shelf.namespace for shelf in shelves])
        if self._herald:
            self._herald.use(shelves)
        for request_id, tracked in self._tracked.items():
            tracked.lookup = tracked.answer = None
            if request_id not in self._waiting:  # It holds KV of the old weights.
                tracked.bar()

    def _bar_adapter(self, lora_id: int) -> None:
        for tracked in self._tracked.values():
            if (lora := tracked.request.lora_request) and lora.lora_int_id == lora_id:
                tracked.bar()

    def _has_requests_to_run(self) -> bool:
        asleep = self._engine is not None and self._engine.model_executor.is_sleeping
        return bool(self._tracked) and not asleep

    def _is_pausing(self) -> bool:
        """A server's pause, and so its sleep, completes only once no save is pending."""
        return self._engine is not None and bool(self._engine.is_scheduler_paused())

    def _is_ready(self) -> bool:
        return self._enabled and self._identity.known

    def _is_saving(self) -> bool:
        return bool(self._saves.pending_blocks) and self._desk.courier.healthy

    def _disable(self, reason: Unsupported) -> None:
        self._enabled = False
        logger.warning("kvpool will neither load nor save on this engine: %s", reason)
