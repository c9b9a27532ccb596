"""A master past its capacity: the order of calls, what it sheds, and the limits on messages."""

import asyncio
import functools
import itertools

import grpc
import pytest
from support.core import BLOCK_BYTES, Master, chain
from support.pool import Cluster

from kvpool_client._common.protocol.constants import PROTOCOL_VERSION, SERVICE, TICKET
from kvpool_client._common.protocol.messages import commit_request
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.api.decoding import MAX_FIELDS, decode
from kvpool_server.master.leader.shedding_queue import SHED_AFTER_S, SheddingQueue
from kvpool_server.validation import BadRequest


class Calls:
    """A call queue on a clock that only its calls move. A shed step takes no time."""

    def __init__(self):
        self.now_s = 0.0
        self._queue = SheddingQueue(lambda: self.now_s)

    async def run(self, step_s, steps=1, size_bytes=1000):
        """Returns how long the call took, and how many of its steps were shed."""
        began_s, were_shed = self.now_s, []

        def step(is_shed):
            self.now_s += 0 if is_shed else step_s
            were_shed.append(is_shed)
            return b"" if len(were_shed) == steps else None

        await self._queue.run(step, size_bytes)
        return self.now_s - began_s, sum(were_shed)


def in_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


@in_a_loop
async def test_the_loop_keeps_turning_and_no_call_is_late_under_a_flood():
    calls, turns_at_s = Calls(), []
    flood = asyncio.gather(*(calls.run(0.002) for _ in range(1000)))
    while not flood.done():  # As a heartbeat does, this needs a turn of the loop.
        turns_at_s.append(calls.now_s)
        await asyncio.sleep(0)
    assert max(b - a for a, b in itertools.pairwise(turns_at_s)) < 0.01
    assert max(seconds for seconds, _ in flood.result()) < SHED_AFTER_S + 0.02
    assert 900 < sum(shed for _, shed in flood.result()) < 950
    assert await calls.run(0.002) == (pytest.approx(0.002), 0)


@in_a_loop
async def test_a_small_call_passes_a_flood_of_large_ones():
    calls = Calls()
    flood = [calls.run(0.002) for _ in range(200)]
    *_, (seconds, shed) = await asyncio.gather(*flood, calls.run(0.001, size_bytes=10))
    assert seconds < 0.01 and not shed


@in_a_loop
async def test_calls_that_were_shed_are_not_kept_while_the_flood_lasts():
    calls, kept = Calls(), []

    async def call_for_a_while(size_bytes):
        while calls.now_s < 5:
            await calls.run(0.002, size_bytes=size_bytes)
            kept.append(len(calls._queue._by_size))

    await asyncio.gather(*(call_for_a_while(number % 50) for number in range(400)))
    assert len(kept) > 10_000 and max(kept) < 2000


@in_a_loop
async def test_a_long_call_is_not_shed_for_its_own_time_and_lets_others_in():
    calls = Calls()
    long = asyncio.ensure_future(calls.run(0.02, steps=100))
    while not long.done():
        assert (await calls.run(0.0001, size_bytes=10))[0] < 0.05
        await asyncio.sleep(0)
    assert long.result()[1] == 0


@in_a_loop
async def test_one_pause_of_the_host_sheds_nothing():
    calls = Calls()
    waiting = asyncio.gather(*(calls.run(0.002) for _ in range(10)))
    await asyncio.sleep(0)
    calls.now_s += 30
    assert not any(shed for _, shed in await waiting)


@in_a_loop
async def test_a_cancelled_call_takes_no_more_steps():
    calls = Calls()
    cancelled = asyncio.ensure_future(calls.run(0.01, steps=100))
    await asyncio.sleep(0)
    cancelled.cancel()
    await calls.run(0.01)
    assert calls.now_s < 0.05


def test_a_shed_batch_misses_and_saves_nothing_but_still_commits():
    master, stored = Master(64 * BLOCK_BYTES), chain("stored", 2)
    master.put(stored)
    locate, _ = master.ask(stored, locate=pb.Empty())
    reserve, reply = master.reserve(chain("written", 2))
    commit = commit_request(reserve, reply, b"\1\1", b"\1\1")
    reserve.keys = b"".join(chain("new", 2))
    run = master.core.begin_batch(pb.RequestBatch(requests=[locate, reserve, commit]), 1)
    while not run.step(is_shed=True):
        pass
    assert run.replies.is_shed
    replies = run.replies.replies
    expected = [[pb.ABSENT] * 2, [pb.THROTTLED] * 2, [pb.STORED] * 2]
    assert [[*reply.outcomes] for reply in replies] == expected
    assert replies[0].tickets == replies[1].tickets == bytes(2 * TICKET.itemsize)
    status = master.status()
    assert (status["shed"], status["used_bytes"]) == ({"lookup": 2, "save": 2}, 4 * BLOCK_BYTES)


def length_delimited(number, body):
    return bytes([number << 3 | 2]) + varint(len(body)) + body


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


@pytest.mark.parametrize(
    ("message_class", "data"),
    [
        (pb.RequestBatch, length_delimited(1, b"") * (MAX_FIELDS + 1)),
        (pb.HelloRequest, length_delimited(2, length_delimited(2, b"") * MAX_FIELDS)),
        (pb.LendRequest, length_delimited(4, length_delimited(1, b"") * MAX_FIELDS)),
    ],
    ids=["flat", "a map within", "nested"],
)
def test_a_message_with_too_many_fields_is_refused_before_it_is_decoded(message_class, data):
    with pytest.raises(BadRequest, match="fields"):
        decode(message_class, data)


def test_bytes_that_look_like_fields_are_not_counted():
    keys = length_delimited(1, b"") * 2 * MAX_FIELDS
    data = pb.RequestBatch(requests=[pb.Request(keys=keys)]).SerializeToString()
    assert decode(pb.RequestBatch, data).requests[0].keys == keys


def repeated_fields():
    """For each repeated field of each RPC's request: the RPC, and the fields that lead to it."""

    def paths_in(descriptor):
        for field in descriptor.fields:
            if field.is_repeated:
                yield (field,)
            if field.message_type and not field.message_type.GetOptions().map_entry:
                yield from ((field, *path) for path in paths_in(field.message_type))

    for rpc in pb.DESCRIPTOR.services_by_name["Master"].methods:
        for path in paths_in(rpc.input_type):
            yield pytest.param(rpc, path, id=".".join([rpc.name, *(field.name for field in path)]))


def valid(name):
    """A message of this type that a master accepts."""
    id_ = bytes(16)
    node = {"capacity_bytes": BLOCK_BYTES, "port": 1, "protocol": "tcp"}
    fields = {
        "HelloRequest": {"protocol_version": PROTOCOL_VERSION},
        "LendRequest": {"protocol_version": PROTOCOL_VERSION, "node": node},
        "Node": node,
        "Namespace": {"id": id_},
        "Request": {"namespace_id": id_, "lookup": {}},
        "Renewal": {"namespace_id": id_},
        "PurgeRecord": {"namespace_id": id_},
        "DumpReport": {"hash_bytes": 32},
        "PrefetchRequest": {"selector": {"tag": "a"}},
        "Traffic": {"path": "tcp", "direction": "get"},
    }
    return getattr(pb, name)(**fields.get(name, {}))


def with_elements(rpc, path, count):
    request = message = valid(rpc.input_type.name)
    for field in path[:-1]:
        message = getattr(message, field.name)
        if hasattr(message, "add"):
            message = message.add()
            message.CopyFrom(valid(field.message_type.name))
    field, elements = path[-1], getattr(message, path[-1].name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        elements.update(dict.fromkeys(map(str, range(count)), "1GB"))
    elif field.message_type:
        elements.extend([valid(field.message_type.name)] * count)
    else:
        element = {field.TYPE_BYTES: bytes(16), field.TYPE_STRING: "a"}.get(field.type, 1)
        elements.extend([element] * count)
    return request.SerializeToString()


@pytest.mark.slow
@pytest.mark.parametrize(("rpc", "path"), [*repeated_fields()])
def test_every_repeated_field_has_a_limit(own_pool, rpc, path):
    def status_of(count):
        method, data = f"/{SERVICE}/{rpc.name}", with_elements(rpc, path, count)
        with grpc.insecure_channel(own_pool.address) as channel:
            try:
                if not rpc.client_streaming:
                    channel.unary_unary(method)(data, timeout=20)
                else:  # A segment's first message and its later ones have different fields.
                    messages = [data] * (2 if rpc.name == "Lend" else 1)
                    list(channel.stream_stream(method)(iter(messages), timeout=20))
            except grpc.RpcError as error:
                return error.code()
        return grpc.StatusCode.OK

    assert status_of(1) == grpc.StatusCode.OK
    assert status_of(70_000) == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.slow
def test_a_session_that_ends_while_its_orders_are_being_sent_gets_a_status(own_pool):
    first = valid("LendRequest").SerializeToString()
    with grpc.insecure_channel(own_pool.address) as channel:
        for _ in range(100):  # About one in ten ends during the write.
            call = channel.stream_stream(f"/{SERVICE}/Lend")(iter([first]), timeout=20)
            list(call)
            assert call.code() == grpc.StatusCode.OK


@pytest.fixture(scope="module")
def own_pool(tmp_path_factory):
    """A master that these requests may pause and fill with nonsense."""
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    yield cluster.serve("1MB")
    cluster.close()
