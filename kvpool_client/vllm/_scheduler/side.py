"""The entry point of the scheduler side. docs/internals.md has diagrams of a save and a load."""

import dataclasses
from typing import Any

from kvpool_client._common.protocol.constants import REPORT_KEY
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.context import SchedulerContext
from kvpool_client._engine.cost_model import CostModel
from kvpool_client._engine.loads import Loads
from kvpool_client._engine.save_report import SaveReport
from kvpool_client._engine.saves import Saves
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.backports.mid_block_states import patch_mid_block_states
from kvpool_client._vllm_compat.call_stack import find_event_publisher
from kvpool_client._vllm_compat.idle_steps import IdleSteps
from kvpool_client._vllm_compat.interfaces import (
    EngineCore,
    KVCacheBlocks,
    KVCacheManager,
    KVConnectorOutput,
    Request,
    SchedulerOutput,
    Snapshot,
    VllmConfig,
)
from kvpool_client.vllm._events.publisher import KVEventPublisher
from kvpool_client.vllm._metadata import ConnectorMetadata, WorkerMetadata
from kvpool_client.vllm._namespace.adapters import Adapters
from kvpool_client.vllm._namespace.media import mm_hashes, warn_if_none_is_trusted
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._scheduler.answer_checkpoints import AnswerCheckpoints
from kvpool_client.vllm._scheduler.checkpoints import Checkpoints
from kvpool_client.vllm._scheduler.dump_reporter import DumpReporter
from kvpool_client.vllm._scheduler.engine_changes import follow_engine_changes
from kvpool_client.vllm._scheduler.hit_rule import HitRule
from kvpool_client.vllm._scheduler.lookups import Lookups
from kvpool_client.vllm._scheduler.policies import RequestPolicies
from kvpool_client.vllm._scheduler.request_state import Prefill, RequestState, new_request_state
from kvpool_client.vllm._scheduler.request_table import RequestTable
from kvpool_client.vllm._scheduler.save_planner import SavePlanner
from kvpool_client.vllm._scheduler.tracing import RequestTracing
from kvpool_client.vllm._stats import PENDING, ConnectorStats

# Lookups are kept fresh for this many requests at the front of the queue.
_REFRESHED_REQUESTS = 16


class SchedulerSide:
    """Passes each of the scheduler's events to the parts that act on it, in the right order.

    The parts hold the state and make the decisions. None of them waits for the pool.
    """

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        cache_manager: KVCacheManager,
        engine: EngineCore | None,
    ) -> None:
        self._config = config
        self._options = options
        self._engine = engine
        self._block_pool = cache_manager.block_pool
        self._has_one_group = len(cache_manager.kv_cache_config.kv_cache_groups) == 1
        timeout_s = options.lookup_timeout_s
        master = AsyncMasterClient(MasterClient(options.settings), timeout_s)
        self._context = context = SchedulerContext(master, config.parallel_config.world_size)

        self._requests = RequestTable()
        self._tracker = tracker = NamespaceTracker(config, options, cache_manager, engine)
        self._adapters = Adapters(
            config.cache_config.enable_prefix_caching, self._requests.on_adapter_changed
        )
        self._tracing = RequestTracing(config)
        self._reporter = DumpReporter(master, tracker, self._tracing)
        publisher = find_event_publisher()
        self._events = KVEventPublisher(options, publisher, cache_manager) if publisher else None

        if tracker.is_enabled:
            patch_mid_block_states(cache_manager)
        rule = HitRule(
            tracker.groups,
            drops_last_block=versions.drops_last_block(config),
            allows_tails=versions.allows_partial_tails(cache_manager),
        )
        checkpoints = Checkpoints(rule, config.cache_config.prefix_cache_retention_interval)
        self._answers = AnswerCheckpoints(rule, checkpoints, self._block_pool, context.clock)

        self._policies = RequestPolicies(master)
        self._cost_model = CostModel(options.limits.quick_load_s)
        self._lookups = Lookups(context, tracker, self._cost_model, timeout_s, rule, checkpoints)
        self._loads = Loads(context, self._cost_model, options.settings.timeout_s)
        self._saves = Saves(
            context,
            self._block_pool,
            self._on_save_end,
            backlog_s=options.settings.timeout_s,
            grace_s=options.limits.save_grace_s,
        )
        self._planner = SavePlanner(
            self._saves,
            tracker,
            self._block_pool,
            self._events,
            rule,
            checkpoints,
            self._answers,
            self._policies,
        )

        self._unallocated: RequestState | None = None  # Matched in this step, but given no blocks.
        self._scheduled_tokens = 0  # In all the steps so far.
        self._idle_steps = IdleSteps(engine, self._is_saving, timeout_s)
        follow_engine_changes(
            engine,
            cache_manager,
            tracker.weights,
            self._adapters,
            self._saves,
            self._answers,
        )
        warn_if_none_is_trusted(config, options.trust_mm_uuids)

    # A request's life.

    def add_request(self, request: Request) -> RequestState:
        self._idle_steps.install()
        salt = self._adapters.load(request.lora_request)
        hash_tokens = self._block_pool.hash_block_size
        state = new_request_state(request, salt, self._config, self._options, hash_tokens)
        self._requests.add(state)
        self._tracing.on_request(request)
        self._policies.on_request(state)
        reports = [state.report.message()]
        self._context.pass_on_troubles()  # They may have grown old while the engine was idle.
        if self._tracker.is_ready:
            self._lookups.refresh(state, reports)
        else:
            self._context.master.send((), reports)
        return state

    def match(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens to load after those in the engine's own cache. None means ask again."""
        state = self._requests.by_id.get(request.request_id) or self.add_request(request)
        if not self._tracker.is_ready:
            return None if self._tracker.is_enabled else 0
        self._check_adapter(state)
        tokens = self._lookups.match(state, local_tokens)
        if tokens is not None:
            self._unallocated = state
        return tokens

    def on_allocated(self, request: Request, blocks: KVCacheBlocks, load_tokens: int) -> None:
        if not (state := self._requests.by_id.get(request.request_id)):
            return
        self._unallocated = None
        self._requests.on_allocated(state)
        self._check_adapter(state)  # vLLM ignores "ask again" for a request that reads no cache.
        if self._config.cache_config.enable_prefix_caching:
            self._tracker.weights.on_kv_cached()
            if versions.shifts_positions(request, self._config):
                self._tracker.weights.on_unhashed_kv_cached()
        self._lookups.time_first_lookup(state)
        if load_tokens:
            self._start_load(state, blocks, load_tokens)
        if not state.is_counted:
            self._count_admission(state, load_tokens)
        state.forget_lookup()

    def on_last_snapshots(self, request: Request, snapshots: list[Snapshot]) -> None:
        """The request has ended at a position where vLLM keeps its Mamba states."""
        state = self._requests.by_id.get(request.request_id)
        if state and state.has_kv and request.status.name != "FINISHED_ERROR":
            self._planner.on_snapshots(state, snapshots)

    def on_finished(self, request: Request) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the response."""
        if not (state := self._requests.remove(request.request_id)):
            return None
        self._lookups.time_first_lookup(state)
        self._loads.cancel(state.report)
        self._saves.poll()
        if state.has_kv and request.status.name != "FINISHED_ERROR":
            self._end_prefill_timer(state)
            self._planner.on_finished(state)
        self._policies.on_finished(state)
        self._answers.release(state)
        state.report.document["mm_hashes"] = mm_hashes(request, range(request.num_tokens))
        self._reporter.on_request_finished(state.report)
        return {REPORT_KEY: state.report.document}

    # A step.

    def build_metadata(self, output: SchedulerOutput) -> ConnectorMetadata:
        self._loads.poll()
        self._saves.poll()
        if self._saves.pending_blocks:
            self._free_blocks_for_engine()
        self._unallocated = None
        for request_id in output.preempted_req_ids or ():
            if state := self._requests.by_id.get(request_id):
                self._answers.release(state)
            self._requests.on_preempted(request_id)
        # The jobs are taken before this step's saves are submitted, whose KV is not computed yet.
        metadata = ConnectorMetadata(*self._context.end_step())
        self._tracker.request_probe(metadata, self._has_requests_to_run)
        self._on_scheduled(output)
        if self._tracker.is_ready:
            for state in self._requests.first_waiting(_REFRESHED_REQUESTS):
                self._lookups.refresh(state)
        return metadata

    def on_worker_output(self, output: KVConnectorOutput) -> None:
        if output.invalid_block_ids and output.invalid_block_ids - self._loads.block_ids():
            self._revoke_saves()  # Another connector's load failed, and later KV rests on it.
        metadata: WorkerMetadata | None = output.kv_connector_worker_meta
        if metadata:
            if metadata.has_lost_cache and self._tracker.weights.had_worker_call:
                self._on_memory_lost()  # Before the results, which may be of saves of zeros.
            for rank, troubles in metadata.troubles.items():
                self._context.troubles.update(rank, troubles, self._context.clock())
                self._context.pass_on_troubles()
            for result in metadata.results:
                self._loads.on_job_result(result)
                self._saves.on_job_result(result)
            for rank_info in metadata.rank_infos:
                if self._tracker.on_rank_info(rank_info):
                    self._on_new_namespaces()
        self._saves.poll()

    # Between steps.

    @property
    def needs_steps(self) -> bool:
        return bool(self._saves.pending_blocks) or self._tracker.needs_steps

    def make_room(self) -> bool:
        has_freed_blocks = self._answers.make_room()
        return self._saves.make_room() or has_freed_blocks

    def dumped_blocks(self) -> dict[str, list[str]]:
        live = [state.report for state in self._requests.by_id.values()]
        return {r.request_id: r.dumped_hex() for r in (*self._reporter.recent(), *live)}

    def take_stats(self) -> ConnectorStats | None:
        if not self._context.counts or self._idle_steps.is_stepping:
            return None
        counts = dict(self._context.counts)
        self._context.counts.clear()
        return ConnectorStats({**counts, PENDING: self._saves.pending_blocks})

    def reset(self) -> None:
        """The engine may be about to discard its KV memory, or to change its weights."""
        self._revoke_saves()
        self._tracker.weights.invalidate()

    def close(self) -> None:
        self._context.master.close()
        self._tracing.close()
        if self._events:
            self._events.close()

    # For RecomputeScheduler.

    def prepare_for_preemptions(self) -> None:
        """Windows and Mamba states are freed before a preemption, so they must be saved earlier."""
        frees_blocks = any(group.kind != "full" for group in self._tracker.groups)
        if frees_blocks and self._options.save_decode_cache is None:
            self._options = dataclasses.replace(self._options, save_decode_cache=True)

    def before_preemption(self, request: Request) -> None:
        state = self._requests.by_id.get(request.request_id)
        if state and state.has_kv:
            self._planner.before_preemption(state)
            state.wait_for_saves_until_s = self._context.clock() + self._options.lookup_timeout_s

    def dumped_blocks_of(self, request: Request) -> list[str]:
        return self._requests.by_id[request.request_id].report.dumped_hex()

    def _check_adapter(self, state: RequestState) -> None:
        if not self._adapters.admit(state.request.lora_request):
            state.disable_caching()

    def _revoke_saves(self) -> None:
        self._answers.release_all()
        self._saves.revoke_all()

    def _on_memory_lost(self) -> None:
        """A call to the workers has unmapped the cache, and vLLM's scheduler was not told.

        Any later save of the blocks that it still lists would store the new memory's zeros.
        """
        self._revoke_saves()
        self._requests.disable_started()
        self._tracker.weights.on_kv_memory_lost()

    def _start_load(self, state: RequestState, blocks: KVCacheBlocks, tokens: int) -> None:
        groups = self._tracker.groups
        # vLLM can go on from a partial load only if the model has one group, of full attention.
        keeps_a_prefix = self._has_one_group and groups[0].kind == "full"
        transfers = self._lookups.transfers_for(state, blocks, tokens)
        self._policies.on_load(state, transfers, [g.number for g in groups if g.kind == "full"])
        prefix_block_tokens = groups[0].block_tokens if keeps_a_prefix else 0
        self._loads.start(state.report, transfers, tokens, prefix_block_tokens)
        state.has_tried_load = True

    def _count_admission(self, state: RequestState, load_tokens: int) -> None:
        state.is_counted = True
        queried_tokens = state.request.num_tokens - state.local_tokens
        self._context.counts.update(
            requests=1, queried_tokens=queried_tokens, hit_tokens=load_tokens
        )
        if state.miss_reason:
            self._context.counts[state.miss_reason] += 1
        if self._tracker.is_ready:
            self._lookups.report_admission(state, load_tokens)

    def _free_blocks_for_engine(self) -> None:
        """Revokes overdue saves that keep a request from starting, or the engine from pausing."""
        if self._unallocated:
            tokens = self._unallocated.request.num_tokens
            needed = sum(tokens // group.block_tokens + 1 for group in self._tracker.groups)
            if self._block_pool.get_num_free_blocks() < needed:
                self._saves.make_room()
        # A server's pause, and so its sleep, completes only once no save is pending.
        if self._engine is not None and self._engine.is_scheduler_paused():
            self._saves.revoke_overdue()

    def _on_scheduled(self, output: SchedulerOutput) -> None:
        states = self._requests.by_id
        for request_id, scheduled_tokens in output.num_scheduled_tokens.items():
            if not (state := states.get(request_id)):
                continue
            if not state.has_kv:
                state.has_kv = True
                state.has_tried_load = False
                self._planner.on_start(state)
                self._start_prefill_timer(state)
                state.report.timeline.enter("prefill")
            elif state.report.timeline.phase == "prefill" and state.request.num_output_tokens:
                self._end_prefill_timer(state)
                self._reporter.on_first_token(state.report)
            self._planner.on_scheduled(state, scheduled_tokens)
        self._scheduled_tokens += output.total_num_scheduled_tokens
        if block_state := output.kv_connector_block_state:
            for request_id, snapshots in block_state.boundary_state_offloads.items():
                state = states.get(request_id)
                if state and state.has_kv:  # One that is still loading has no Mamba state yet.
                    self._planner.on_snapshots(state, snapshots)

    def _start_prefill_timer(self, state: RequestState) -> None:
        request = state.request
        tokens = request.num_tokens - request.num_computed_tokens
        if not request.num_output_tokens and tokens >= self._block_pool.hash_block_size:
            state.prefill = Prefill(self._context.clock(), tokens, self._scheduled_tokens)

    def _end_prefill_timer(self, state: RequestState) -> None:
        if state.prefill and state.request.num_output_tokens:
            now_s = self._context.clock()
            seconds = now_s - state.prefill.started_at_s
            self._cost_model.prefills.add(now_s, state.prefill.tokens, seconds)
            # Other requests shared those steps, so the engine's speed counts their tokens too.
            timeline = state.report.timeline
            timeline.prefill_tokens = self._scheduled_tokens - state.prefill.engine_tokens
            timeline.prefill_seconds = seconds
            state.prefill = None

    def _on_save_end(self, report: SaveReport) -> None:
        if self._events:
            self._events.on_save_end(report)
        self._reporter.on_save_end(report)

    def _on_new_namespaces(self) -> None:
        namespaces = self._tracker.namespaces
        self._context.master.describe([each.namespace for each in namespaces])
        if self._events:
            self._events.set_namespaces([each.id for each in namespaces])
        self._requests.on_new_namespaces()

    def _has_requests_to_run(self) -> bool:
        is_asleep = self._engine is not None and self._engine.model_executor.is_sleeping
        return bool(self._requests.by_id) and not is_asleep

    def _is_saving(self) -> bool:
        return bool(self._saves.pending_blocks) and self._context.master.is_healthy
