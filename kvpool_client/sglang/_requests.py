"""Tells the master what the pool did for each request, for `kvpool explain` and the hit rate."""

import time
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvpool_client._common.protocol.constants import (
    KEY_BYTES,
    MAX_REQUEST_ID_BYTES,
    SGLANG_SEQUENCE,
)
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.jobs import JobResult
from kvpool_client._engine.policies.hints import Retention
from kvpool_client._engine.save_report import SaveReport
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.sglang._namespaces import RankNamespaces
from kvpool_client.sglang._pages import KV
from kvpool_client.sglang._store import Lookup

_HEALTH_CHECK_PREFIX = "HEALTH_CHECK"


@dataclass(frozen=True)
class Match:
    """What a lookup found of a request's prompt. It counts pages from its own first."""

    started_s: float
    ended_s: float
    lookup: Lookup | None  # None if the master did not answer. Its first shard is the main one.
    hit_pages: int = 0
    main_pages: int = 0  # The hit that the main shard alone would allow.
    wanted: tuple[bytes, bytes] | None = None  # The namespace and key that cut that hit short.


class LoadStep(NamedTuple):
    """One of the calls in which SGLang loads a request's pages."""

    started_s: float
    ended_s: float
    has_failed: bool
    result: JobResult | None


class RequestRecord:
    """One request. HiCache's threads set `match` and add to `loads`, and touch nothing else."""

    def __init__(self, request_id: str) -> None:
        max_bytes = MAX_REQUEST_ID_BYTES - len(SGLANG_SEQUENCE)
        api_id = request_id.encode(errors="replace")[-max_bytes:].decode(errors="ignore")
        self.report = SaveReport(request_id, api_id, SGLANG_SEQUENCE + api_id)
        self.retention: Retention | None = None
        self.match: Match | None = None
        self.loads: deque[LoadStep] = deque()
        self.prefill_started_s = 0.0


class RequestRecords:
    """The records of an engine's requests. Each lasts as long as SGLang's own object for it."""

    def __init__(
        self,
        master: AsyncMasterClient,
        namespaces: RankNamespaces,
        page_tokens: int,
        is_reporter: bool,
    ) -> None:
        """Only one rank of an engine `is_reporter`, so that each request counts once."""
        self._master = master
        self._namespaces = namespaces
        self._page_tokens = page_tokens
        self._is_reporter = is_reporter
        self._by_request: weakref.WeakKeyDictionary[Any, RequestRecord]
        self._by_request = weakref.WeakKeyDictionary()
        self._by_id: weakref.WeakValueDictionary[str, RequestRecord]
        self._by_id = weakref.WeakValueDictionary()
        self._prefilling: weakref.WeakSet[Any] = weakref.WeakSet()

    def find(self, extra_info: Any) -> RequestRecord | None:
        """The record of the request that one of HiCache's calls is for."""
        details = extra_info.extra_info if extra_info else None
        return self._by_id.get(details.get("request_id")) if details else None

    def add(self, request: Any) -> RequestRecord | None:
        """Returns the request's record, if that is new."""
        if request in self._by_request or request.rid.startswith(_HEALTH_CHECK_PREFIX):
            return None
        record = self._by_request[request] = self._by_id[request.rid] = RequestRecord(request.rid)
        return record

    def on_batch(self, batch: Any) -> None:
        if not self._is_reporter:
            return
        if self._prefilling:
            for request in [each for each in self._prefilling if each.output_ids]:
                report = self._end_prefill(request, self._by_request[request])
                report.timeline.enter("decode")
                self._master.send_with_next_call(report.progress_message())
        if not batch.forward_mode.is_extend():
            return
        for request in batch.reqs:
            record = self._by_request.get(request)
            if record and record.report.timeline.phase == "queue":
                self._admit(request, record)
            if record and request in self._prefilling:
                record.report.timeline.prefill_tokens += batch.extend_num_tokens

    def finish(self, request: Any) -> RequestRecord | None:
        record = self._by_request.pop(request, None)
        if record and self._is_reporter:
            report = self._end_prefill(request, record)
            report.timeline.enter(None)
            report.finished = True
            message = report.message()
            if shards := self._namespaces.current.get(KV):
                message.namespace_id = shards[0].id
            self._master.send((), [message])
        return record

    def _end_prefill(self, request: Any, record: RequestRecord) -> SaveReport:
        if request in self._prefilling:
            self._prefilling.remove(request)
            record.report.timeline.prefill_seconds = time.monotonic() - record.prefill_started_s
        return record.report

    def _admit(self, request: Any, record: RequestRecord) -> None:
        """SGLang is about to run the request's first tokens, and knows what it has loaded."""
        timeline, match, loads = record.report.timeline, record.match, list(record.loads)
        has_failed = any(load.has_failed for load in loads)
        timeline.enter("prefill")
        if match:
            timeline.add("lookup", match.started_s, match.ended_s, has_failed=not match.lookup)
        if loads:
            results = [load.result for load in loads if load.result]
            start_s, end_s = loads[0].started_s, loads[-1].ended_s
            timeline.add("load", start_s, end_s, has_failed=has_failed, results=results)
        record.report.loaded_tokens = request.cached_tokens_storage
        record.prefill_started_s = time.monotonic()
        record.match = None  # A long prompt's tickets take much memory.
        self._prefilling.add(request)
        if shards := self._namespaces.current.get(KV):
            admission = pb.Request(namespace_id=shards[0].id)
            admission.admit.request_id = record.report.api_id
            admission.admit.sequence_id = record.report.sequence_id
            self._count_tokens(admission, request, match, has_failed)
            self._master.send([admission])

    def _count_tokens(
        self, admission: pb.Request, request: Any, match: Match | None, has_failed_load: bool
    ) -> None:
        """Fills in the Admit message's tokens and keys, which kvpool.proto describes."""
        admit, page_tokens = admission.admit, self._page_tokens
        admit.block_tokens = page_tokens
        admit.prompt_tokens = len(request.origin_input_ids)
        admit.hit_tokens = request.cached_tokens_storage
        admit.held_tokens = max(0, request.cached_tokens - admit.hit_tokens)
        cached_tokens = admit.held_tokens + admit.hit_tokens
        if not match:  # SGLang looks nothing up for a short rest of a prompt.
            rest_tokens = admit.prompt_tokens - 1 - cached_tokens
            admit.barred_tokens = rest_tokens if rest_tokens >= page_tokens else 0
            return
        if not match.lookup:
            admit.unanswered = True
            return

        first_page = (request.storage_prefetch_last_match_len or 0) // page_tokens
        unused_tokens = max(0, (first_page + match.hit_pages) * page_tokens - cached_tokens)
        if has_failed_load:
            admit.hit_tokens += unused_tokens
        else:
            admit.skipped_tokens = unused_tokens
        # The engine may have gained some pages since the lookup.
        supplied_pages = max(match.hit_pages, cached_tokens // page_tokens - first_page)
        first_missing = max(supplied_pages, match.main_pages)
        admission.keys = match.lookup.requests[0].keys[first_missing * KEY_BYTES :]
        if match.wanted and first_missing > supplied_pages:
            admit.stranded_blocks = first_missing - supplied_pages
            admit.wanted_namespace_id, admit.wanted_key = match.wanted
