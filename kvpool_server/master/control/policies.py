"""Applies the policies that come with clients' requests: expiry, tags, retention and prefetches."""

from kvpool_client._common.protocol.policy import tag_digest
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import BlockPolicy, Table
from kvpool_server.master.observe.dump_reports import DumpReports

# For a request with no policy, by whether its client would have sent one.
NO_POLICY = {is_searchable: BlockPolicy([], 0, is_searchable) for is_searchable in (False, True)}


class Policies:
    """The part of a request that its Policy and its Purpose ask for."""

    def __init__(self, table: Table, reports: DumpReports) -> None:
        self._table = table
        self._reports = reports
        self.unretained_blocks = 0  # Those that did not fit in the share that may be retained.

    def read(self, request: pb.Request, is_searchable: bool) -> BlockPolicy:
        """The policy as the table takes it. Call it once for a request that supplies its keys."""
        policy = request.policy
        if policy.request_id:
            self._reports.add_items(request)
        tags = [tag_digest(tag) + tag.encode() for tag in set(policy.tags)]
        tags += [policy.salt_digest] if policy.salt_digest else []
        return BlockPolicy(tags, policy.ttl_ms, is_searchable)

    def after_supply(self, request: pb.Request, reply: pb.Reply) -> None:
        reply.is_policy_applied = True
        if request.policy.retain_ms:
            self._retain(request, reply)

    def run_purpose(
        self, request: pb.Request, reply: pb.Reply, local: list[int], is_searchable: bool
    ) -> None:
        """`local` has the slots of the segments on the caller's host."""
        table, namespace_id, keys = self._table, request.namespace_id, request.keys
        reply.outcomes = table.lookup(namespace_id, keys)
        match request.purpose:
            case pb.SUPPLY:
                table.supply(namespace_id, keys, self.read(request, is_searchable))
                self.after_supply(request, reply)
            case pb.RETAIN:
                self._retain(request, reply)
            case pb.PREFETCH:
                table.prefetch(namespace_id, keys, local)
            case _:
                return
        reply.is_policy_applied = True

    def _retain(self, request: pb.Request, reply: pb.Reply) -> None:
        policy, namespace_id, keys = request.policy, request.namespace_id, request.keys
        if not policy.retain_ms:
            self._table.release(namespace_id, keys, policy.release_within_ms)
            return
        reply.retained_keys, refused = self._table.retain(
            namespace_id, keys, policy.retain_ms, False
        )
        self.unretained_blocks += refused
