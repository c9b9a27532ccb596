"""Every RPC of the master, through its real handlers, on a clock that never waits."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import atheris
import grpc

from fuzz.messages import Maker
from kvpool_client._contract import SERVICE
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.caps import Caps
from kvpool_server.master.core import EVICTIONS, Core
from kvpool_server.master.metrics import StatusCollector
from kvpool_server.master.office import Office
from kvpool_server.master.service import Service

METHODS = [*pb.DESCRIPTOR.services_by_name["Master"].methods]
METHODS += [method for method in METHODS if method.client_streaming] * 4


class Refused(Exception):
    pass


class HastyLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self._now, self._selector.select = 0.0, self._skip

    def time(self):
        return self._now

    def _skip(self, seconds):
        self._now += seconds
        return []


class Call:
    def __init__(self, method, maker):
        self.method, self._maker = method, maker
        self.inbox = asyncio.Queue()
        self.read = self.inbox.get

    def peer(self):
        return "ipv4:127.0.0.1:1"

    async def write(self, message):
        reply = getattr(pb, self.method.output_type.name).FromString(message)
        self._maker.tickets += [r.tickets for r in getattr(reply, "replies", ()) if r.tickets]

    async def abort(self, code, details):
        assert details
        raise Refused

    async def run(self, handler, message):
        self.inbox.put_nowait(message)
        with contextlib.suppress(Refused):
            await (handler.unary_unary or handler.unary_stream or handler.stream_stream)(
                message, self
            )


def check(data):
    with contextlib.closing(HastyLoop()) as loop:
        loop.run_until_complete(_play(atheris.FuzzedDataProvider(data), loop))


async def _play(source, loop):
    maker = Maker(source)
    core = Core(loop.time, 1, maker.pick(EVICTIONS), Caps(*maker.pick([(0, 0), (9000, 20_000)])))
    office = Office(core, lambda: True)
    handlers = Service(lambda: office, lambda term: None, ()).handler()
    tasks = {asyncio.create_task(office.run()): None}
    for _ in range(60):
        if not source.remaining_bytes():
            break
        method = maker.pick(METHODS)
        message = maker.fill(getattr(pb, method.input_type.name)()).SerializeToString()
        if maker.is_odd():
            message = message[: maker.pick(range(200))] + source.ConsumeBytes(maker.pick(range(30)))
        open_calls = [call for call in tasks.values() if call and call.method is method]
        if method.client_streaming and (call := maker.pick([*open_calls * 3, None])):
            call.inbox.put_nowait(grpc.aio.EOF if maker.is_odd() else message)
        else:
            handler = handlers.service(SimpleNamespace(method=f"/{SERVICE}/{method.name}"))
            call = Call(method, maker)
            tasks[asyncio.create_task(call.run(handler, message))] = call
        await asyncio.sleep(maker.pick((0.001,) * 5 + (0.03, 0.3, 1.3)))
        for task in [task for task in tasks if task.done()]:
            task.result()
            del tasks[task]
        core.table.audit()
    list(StatusCollector(json.loads(json.dumps(office.document(), allow_nan=False))).collect())
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        assert not isinstance(result, Exception), result
    await asyncio.sleep(0.1)
    core.table.audit()
