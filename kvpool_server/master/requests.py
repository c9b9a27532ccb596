"""The requests of the Exchange RPC: what each does to the table, and how each is shed."""

from collections import Counter
from typing import NamedTuple

from kvpool_client._common.protocol.constants import KEY_BYTES, TICKET
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Caller, Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.cluster.scratch import ScratchSpace
from kvpool_server.master.cluster.segments import SegmentRegistry
from kvpool_server.master.control.policies import NO_POLICY, Policies
from kvpool_server.master.observe.capture import CallLog
from kvpool_server.master.observe.dump_reports import DumpReports
from kvpool_server.master.observe.misses import MissTracker
from kvpool_server.master.observe.models import ModelUsage
from kvpool_server.master.observe.prompts import PromptUsage
from kvpool_server.master.observe.tenants import TenantUsage

# The outcomes of a reserve that count as failures.
REFUSALS = (pb.NO_SPACE, pb.TOO_LARGE, pb.NO_NODE, pb.THROTTLED, pb.OVER_CAP)
_ABSENT_AS_PAUSED = bytes.maketrans(bytes([pb.ABSENT]), bytes([pb.PAUSED]))


class Sender(NamedTuple):
    """Who sent a batch, and what it says of the segments."""

    writer: tuple[int, int]  # Its stream's id, and its own.
    caller: Caller
    local_slots: list[int]
    unreachable_slots: list[int]
    sends_policies: bool


class Requests:
    """Answers single requests, and counts the answers."""

    def __init__(
        self,
        table: Table,
        segments: SegmentRegistry,
        pauses: Pauses,
        policies: Policies,
        models: ModelUsage,
        tenants: TenantUsage,
        misses: MissTracker,
        prompts: PromptUsage,
        scratch: ScratchSpace,
    ) -> None:
        self._table = table
        self._segments = segments
        self._pauses = pauses
        self._policies = policies
        self._models = models
        self._tenants = tenants
        self._misses = misses
        self.prompts = prompts
        self._scratch = scratch
        self.looked_up_keys = 0
        self.hit_keys = 0
        self.put_outcomes: Counter[int] = Counter()
        self.shed_keys = {"lookup": 0, "save": 0}

    def run(self, request: pb.Request, sender: Sender, reply: pb.Reply) -> None:
        table = self._table
        namespace_id, keys = NamespaceId(request.namespace_id), PackedKeys(request.keys)
        match request.WhichOneof("operation"):
            case "lookup" | "reserve" if _has_labels(request) and table.has_long_log:
                self.shed(request, sender, reply)
            case "lookup" if request.purpose:
                self._policies.run_purpose(
                    request, reply, sender.local_slots, sender.sends_policies
                )
            case "lookup" | "locate" if self._pauses.is_paused("loads", namespace_id):
                outcomes = bytes([pb.ABSENT]) * (len(keys) // KEY_BYTES)
                _refuse(request, reply, outcomes)
                self._count_hits(request, outcomes)
            case "reserve" if self._pauses.is_paused("saves", namespace_id):
                outcomes = table.lookup(namespace_id, keys).translate(_ABSENT_AS_PAUSED)
                table.note_refused(namespace_id, keys)
                _refuse(request, reply, outcomes)
                self._count_puts(outcomes, pb.PRESENT, pb.PAUSED)
            case "lookup":
                reply.outcomes = outcomes = table.lookup(namespace_id, keys)
                self._count_hits(request, outcomes)
            case "locate":
                outcomes = self._fill_reply(reply, *table.locate(namespace_id, keys, sender.caller))
                self._count_hits(request, outcomes)
            case "reserve":
                self._reserve(request, sender, reply)
            case "commit":
                commit = request.commit
                outcomes = table.commit(namespace_id, keys, commit.write_ids, commit.written)
                reply.outcomes = outcomes
                self._count_puts(outcomes, pb.STORED, pb.TRANSFER_FAILED)
            case "drop":
                table.drop(namespace_id, keys, request.drop.tickets)
            case "admit":
                self._models.on_admit(namespace_id, request.admit)
                misses = self._misses.on_admit(request, sender.unreachable_slots)
                self.prompts.on_admit(namespace_id, request.admit, misses)
            case "scratch":
                self._scratch.run(request.scratch, reply)

    def shed(self, request: pb.Request, sender: Sender, reply: pb.Reply) -> None:
        """Answer without looking at the table. A commit or a drop still runs: it ends work."""
        match request.WhichOneof("operation"):
            case "lookup" if request.purpose == pb.RETAIN:
                self.run(request, sender, reply)  # A release ends work too, and must not be lost.
            case "lookup" | "locate":
                count = len(request.keys) // KEY_BYTES
                _refuse(request, reply, bytes([pb.ABSENT]) * count)
                self.shed_keys["lookup"] += count
            case "reserve":
                count = len(request.keys) // KEY_BYTES
                _refuse(request, reply, bytes([pb.THROTTLED]) * count)
                self.shed_keys["save"] += count
            case "admit":
                self._models.on_admit(NamespaceId(request.namespace_id), request.admit)
                self.prompts.on_admit(NamespaceId(request.namespace_id), request.admit)
            case _:
                self.run(request, sender, reply)

    def renew(self, renewal: pb.Renewal) -> None:
        if renewal.write_ids:
            self._table.renew_writes(
                renewal.namespace_id, renewal.keys, renewal.write_ids, renewal.lease_ms
            )
        else:
            self._table.renew_leases(renewal.namespace_id, renewal.keys)

    def _reserve(self, request: pb.Request, sender: Sender, reply: pb.Reply) -> None:
        reserve, has_policy = request.reserve, request.HasField("policy")
        is_searchable = sender.sends_policies
        answer = self._table.reserve(
            request.namespace_id,
            request.keys,
            reserve.sizes,
            reserve.parent,
            sender.writer,
            reserve.lease_ms,
            sender.caller,
            self._policies.read(request, is_searchable) if has_policy else NO_POLICY[is_searchable],
        )
        self._count_puts(self._fill_reply(reply, *answer), pb.PRESENT, pb.BUSY, *REFUSALS)
        if has_policy:
            self._policies.after_supply(request, reply)

    def _fill_reply(
        self, reply: pb.Reply, outcomes: bytes, tickets: bytes, extents: bytes, slots: set[int]
    ) -> bytes:
        """Copy the table's answer to a locate or reserve into `reply`. Returns the outcomes."""
        reply.outcomes, reply.tickets, reply.extents = outcomes, tickets, extents
        for slot in slots:
            segment = self._segments.by_slot[slot]
            reply.nodes.append(segment.description)
            if segment.is_in_doubt:
                reply.nodes[-1].is_in_doubt = True
        return outcomes

    def _count_hits(self, request: pb.Request, outcomes: bytes) -> None:
        self._misses.on_lookup(request, outcomes)
        self.looked_up_keys += len(outcomes)
        hits = outcomes.count(pb.PRESENT)
        self.hit_keys += hits
        self._tenants.count(NamespaceId(request.namespace_id), lookups=len(outcomes), hits=hits)

    def _count_puts(self, outcomes: bytes, *counted_outcomes: int) -> None:
        for outcome in counted_outcomes:
            if outcome in outcomes:
                self.put_outcomes[outcome] += outcomes.count(outcome)


class BatchRun:
    """One batch, which is run a request at a time. Other calls may run between the steps."""

    def __init__(
        self,
        requests: Requests,
        segments: SegmentRegistry,
        dump_reports: DumpReports,
        call_log: CallLog,
        batch: pb.RequestBatch,
        stream_id: int,
    ) -> None:
        self._requests = requests
        self._dump_reports = dump_reports
        self._call_log = call_log
        self.batch = batch
        self._unanswered = [*batch.requests][::-1]
        self.replies = pb.ReplyBatch(nodes_version=segments.version)
        slow: list[int] = []
        unreachable: list[int] = []
        sick: list[int] = []
        if batch.HasField("troubles"):
            slow = segments.slots_of(batch.troubles.slow)
            unreachable = segments.slots_of(batch.troubles.unreachable)
            sick = [slot for slot in slow + unreachable if segments.by_slot[slot].trouble]
        local = segments.slots_of(batch.local_segments)
        caller = Caller(local, slow, unreachable, sick)
        writer = stream_id, batch.client_id
        self._sender = Sender(writer, caller, local, unreachable, batch.sends_policies)
        self._renewals = [*batch.renewals]

    def step(self, is_shed: bool) -> bool:
        """Apply a renewal, or answer the next request. Returns True once the batch has ended."""
        if self._renewals:
            self._requests.renew(self._renewals.pop())
            return False
        if self._unanswered:
            if is_shed:
                self.replies.is_shed = True
            answer = self._requests.shed if is_shed else self._requests.run
            request, reply = self._unanswered.pop(), self.replies.replies.add()
            answer(request, self._sender, reply)
            if self._call_log.is_on:
                self._call_log.record(request, reply, self.batch.client_id)
        if self._unanswered:
            return False
        for report in self.batch.dump_reports:
            self._dump_reports.add(report)
            self._requests.prompts.on_dump_report(report)
        return True


def _has_labels(request: pb.Request) -> bool:
    """Whether it may give its blocks new labels. A request only to retain is never shed."""
    return request.HasField("policy") and request.purpose != pb.RETAIN


def _refuse(request: pb.Request, reply: pb.Reply, outcomes: bytes) -> None:
    """Give these outcomes, and no tickets."""
    reply.outcomes = outcomes
    # No block is written, so there is nothing to which a policy would not apply.
    reply.is_policy_applied = request.HasField("policy") or bool(request.purpose)
    if not request.HasField("lookup"):
        reply.tickets = bytes(len(outcomes) * TICKET.itemsize)
