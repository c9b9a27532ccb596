"""Fuzzes every RPC of the master, through its real handlers, on a clock that never waits."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import atheris
import grpc

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._common.protocol.messages import commit_request, marking
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.service import MasterService
from kvpool_server.master.core import Core
from kvpool_server.master.leader.term import LeaderTerm
from kvpool_server.master.observe.metrics import StatusCollector
from system.fuzz.messages import Maker

MASTER = pb.DESCRIPTOR.services_by_name["Master"]
EXCHANGE, LEND = MASTER.methods_by_name["Exchange"], MASTER.methods_by_name["Lend"]
METHODS = [*MASTER.methods, *[EXCHANGE] * 20, *[LEND] * 3]  # The repeats weight the choice.


class Refused(Exception):
    """The master ended a call with an error status."""


class NoWaitLoop(asyncio.SelectorEventLoop):
    """An event loop that moves its clock forward in place of sleeping."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector.select = self._skip

    def time(self):
        return self._now

    def _skip(self, seconds):
        self._now += seconds
        return []


class Call:
    """One call. It is the handler's gRPC context, and it answers most replies as a client would."""

    def __init__(self, method, maker):
        self.method, self._maker = method, maker
        self.inbox = asyncio.Queue()
        self._last = b""

    async def read(self):
        self._last = await self.inbox.get()
        return self._last

    def peer(self):
        return "ipv4:127.0.0.1:1"

    async def write(self, message):
        reply = getattr(pb, self.method.output_type.name).FromString(message)
        self._maker.tickets += [r.tickets for r in getattr(reply, "replies", ()) if any(r.tickets)]
        follow_up = {"Lend": self._answer_orders, "Exchange": self._commit}.get(self.method.name)
        if follow_up and self._maker.pick((True,) * 5 + (False,)):
            answer = follow_up(reply)
            if answer:
                self.inbox.put_nowait(answer.SerializeToString())

    def _answer_orders(self, orders):
        answer = pb.LendRequest(recorded_purges=[purge.number for purge in orders.purges.records])
        ended = self._maker.pick((answer.finished_copies,) * 3 + (answer.failed_copies,))
        ended.extend(copy.number for copy in orders.copies)
        return answer

    def _commit(self, batch):
        requests = pb.RequestBatch.FromString(self._last).requests
        commits = []
        for request, reply in zip(requests, batch.replies, strict=True):
            granted = reply.outcomes.translate(marking(pb.GRANTED))
            if any(granted):
                commits.append(commit_request(request, reply, granted, granted))
        return pb.RequestBatch(requests=commits) if commits else None

    async def abort(self, code, details):
        assert details
        raise Refused

    async def run(self, handler, message):
        self.inbox.put_nowait(message)
        handle = handler.unary_unary or handler.unary_stream or handler.stream_stream
        with contextlib.suppress(Refused):
            await handle(message, self)


def check(data):
    """Run one input of the fuzzer. No handler may raise, and the table must stay consistent."""
    with contextlib.closing(NoWaitLoop()) as loop:
        loop.run_until_complete(_play(atheris.FuzzedDataProvider(data), loop))


async def _play(source, loop):
    maker = Maker(source)
    core = Core(loop.time, 1, maker.pick(EVICTIONS), Caps(*maker.pick([(0, 0), (9000, 20_000)])))
    term = LeaderTerm(core, lambda: True)
    handlers = MasterService(lambda: term, lambda number: None, ()).handler()
    tasks = {asyncio.create_task(term.run()): None}  # Each task, with its call.

    def start(method, message):
        handler = handlers.service(SimpleNamespace(method=f"/{SERVICE}/{method.name}"))
        call = Call(method, maker)
        tasks[asyncio.create_task(call.run(handler, message))] = call
        return call

    for number in range(maker.pick((3, 2, 1, 0))):
        node = pb.Node(segment_id=number, name="aba"[number], is_disk=number == 2, port=1)
        node.capacity_bytes, node.protocol = 32768, "tcp"
        call = start(LEND, pb.LendRequest(protocol_version=1, node=node).SerializeToString())
        await asyncio.sleep(0)
        call.inbox.put_nowait(pb.LendRequest(inventory_ends=True).SerializeToString())
    for _ in range(60):
        if not source.remaining_bytes():
            break
        method = maker.pick(METHODS)
        message = maker.fill(getattr(pb, method.input_type.name)()).SerializeToString()
        if maker.should_misbehave():
            message = message[: maker.pick(range(200))] + source.ConsumeBytes(maker.pick(range(30)))
        open_calls = [call for call in tasks.values() if call and call.method is method]
        call = maker.pick([*open_calls * 3, None]) if method.client_streaming else None
        if call:
            call.inbox.put_nowait(grpc.aio.EOF if maker.should_misbehave() else message)
        else:
            start(method, message)
        await asyncio.sleep(maker.pick((0.001,) * 12 + (0.03, 0.03, 0.3, 1.3)))
        for task in [task for task in tasks if task.done()]:
            task.result()
            del tasks[task]
        core.table.audit()
    list(StatusCollector(json.loads(json.dumps(term.document(), allow_nan=False))).collect())
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        assert not isinstance(result, Exception), result
    await asyncio.sleep(0.1)
    core.table.audit()
