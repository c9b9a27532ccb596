"""The Purge RPC: turns a request into purges, and says what they did and whether that will last."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_PURGE_KEYS
from kvpool_client._common.protocol.messages import marking, select_keys, split_keys
from kvpool_client._common.protocol.policy import DIGEST_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import validation
from kvpool_server.master import checks
from kvpool_server.master._table import Table
from kvpool_server.master.admin.purges import NO_NAMESPACE, Purges
from kvpool_server.master.cluster.names import label_of
from kvpool_server.master.cluster.sessions import SegmentSessions
from kvpool_server.master.control.selection import JobResults, digest_of, keys_of_request
from kvpool_server.master.observe.dump_reports import DumpReports

_MAX_DELETIONS = 4096
_MAX_PURGED_REQUESTS = 1 << 16
# What `withdraw_supplier` says of a key's other suppliers.
_NONE, _SOME, _UNKNOWN = range(3)


@dataclass
class _Deletion:
    """What one Purge call has done so far."""

    wipes: bool
    number: int = 0  # Of its last purge. A segment records the earlier ones no later.
    blocks: int = 0
    spared_blocks: int = 0
    job: int = 0  # For a tag or a salt.
    gaps: list[str] = field(default_factory=list)


class Deletions:
    """The latest Purge calls, by the number of their last purge."""

    def __init__(
        self,
        table: Table,
        purges: Purges,
        sessions: SegmentSessions,
        reports: DumpReports,
        jobs: JobResults,
    ) -> None:
        self._table = table
        self._purges = purges
        self._sessions = sessions
        self._reports = reports
        self._jobs = jobs
        self._recent: OrderedDict[int, _Deletion] = OrderedDict()
        # The hash of each sequence's keys, with its request's id. A repeated purge of a request
        # must not take a second supplier from its blocks.
        self._withdrawn: OrderedDict[int, None] = OrderedDict()

    def start(self, request: pb.PurgeRequest, now_ns: int) -> int:
        """Begins to remove the blocks. Returns the number for `reply`."""
        if request.awaited_number:
            if request.awaited_number not in self._recent:
                raise checks.NotFound("the master no longer knows that purge. Repeat it")
            return request.awaited_number
        deletion = _Deletion(request.wipe)
        if not request.HasField("selector"):
            validation.check_purge(request)
            records = [pb.PurgeRecord(namespace_id=request.namespace_id, keys=request.keys)]
        else:
            checks.check_selector(request.selector)
            digest = digest_of(request.selector)
            records = [] if digest else self._of_request(request.selector.request_id, deletion)
            # A request with no block of its own gets a purge of a tag that nothing has.
            tag = pb.PurgeRecord(
                namespace_id=NO_NAMESPACE, tag_digest=digest or bytes(DIGEST_BYTES)
            )
            records = records or [tag]
            if digest and (count := self._table.unsearchable_blocks):
                deletion.gaps.append(
                    f"{count:,} blocks came from older agents, and so carry no tag or salt"
                )
        for record in records:
            record.wipe = request.wipe
            deletion.number, blocks, deletion.job = self._purges.add(record, now_ns)
            deletion.blocks += blocks
        self._recent[deletion.number] = deletion
        if len(self._recent) > _MAX_DELETIONS:
            self._recent.popitem(last=False)
        return deletion.number

    def has_removed(self, number: int) -> bool:
        """Whether its blocks have all left the index."""
        return number not in self._recent or self._table.has_job_ended(self._recent[number].job)

    def reply(self, number: int) -> pb.PurgeReply:
        deletion = self._recent.get(number) or _Deletion(wipes=False)
        counts = self._jobs.get(deletion.job)
        active, lacking = self._sessions.active(), self._sessions.lacking_purge(number)
        reply = pb.PurgeReply(
            number=number,
            recorded_segments=len(active) - len(lacking),
            unrecorded_nodes=sorted({session.segment.description.name for session in lacking}),
            is_under_way=any(session.segment.is_up for session in lacking),
            blocks=deletion.blocks + counts.done,
            spared_blocks=deletion.spared_blocks + counts.spared,
            absent_segments=sorted(map(label_of, self._sessions.durable.absent())),
            gaps=deletion.gaps,
        )
        if deletion.wipes:
            nodes = (session.segment.description for session in active)
            reply.unwiped_nodes.extend(sorted({node.name for node in nodes if not node.can_wipe}))
        return reply

    def _of_request(self, request_id: str, deletion: _Deletion) -> list[pb.PurgeRecord]:
        """Purges of the request's keys, but for those that another request has supplied too."""
        batches, deletion.gaps = keys_of_request(self._reports, request_id)
        marks = [hash((request_id, *batch)) for batch in batches]
        are_first = [mark not in self._withdrawn for mark in marks]
        # The samples of one request share their prompt, so all withdraw before any is judged.
        for (namespace_id, keys), is_first in zip(batches, are_first, strict=True):
            self._table.withdraw_supplier(namespace_id, keys, is_first)
        self._withdrawn.update(dict.fromkeys(marks))
        while len(self._withdrawn) > _MAX_PURGED_REQUESTS:
            self._withdrawn.popitem(last=False)
        records, spared, unknown = [], set(), 0
        step = MAX_PURGE_KEYS * KEY_BYTES
        for namespace_id, keys in dict.fromkeys(batches):
            others = self._table.withdraw_supplier(namespace_id, keys, False)
            own, kept = (select_keys(keys, others.translate(marking(n))) for n in (_NONE, _SOME))
            unknown += others.count(_UNKNOWN)
            spared |= {(namespace_id, key) for key in split_keys(kept)}
            records += [
                pb.PurgeRecord(namespace_id=namespace_id, keys=own[at : at + step])
                for at in range(0, len(own), step)
            ]
        deletion.spared_blocks = len(spared)
        if unknown:
            deletion.gaps.append(
                f"{unknown:,} blocks were left, since their node has rejoined and the master no "
                "longer knows who else supplied them. Purge a tag, a salt or the namespace"
            )
        return records
