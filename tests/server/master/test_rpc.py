"""The master's answers to calls that break its contract."""

import random

import grpc
import pytest

from kvpool_client import Agent
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._proto import kvpool_pb2 as pb

ID, KEY, SIZE = bytes(16), bytes(32), (100).to_bytes(4, "little")
MASTER = pb.DESCRIPTOR.services_by_name["Master"]


@pytest.fixture
def call(pool, namespace):
    """A function that sends raw bytes to an RPC, and returns the status code and its details."""

    def call(method, message):
        data = message if isinstance(message, bytes) else message.SerializeToString()
        try:
            list(channel.stream_stream(f"/{SERVICE}/{method}")(iter([data]), timeout=10))
        except grpc.RpcError as error:
            return error.code(), error.details()
        return grpc.StatusCode.OK, ""

    channel = grpc.insecure_channel(pool.address, [("grpc.enable_http_proxy", 0)])
    with channel, Agent(pool.address, namespace) as agent:
        agent.put(["kept"], [b"safe"])
        yield call
        assert agent.get(["kept"], [bytearray(4)]) == [True]


def batch(**fields):
    return pb.RequestBatch(requests=[pb.Request(**{"namespace_id": ID, "keys": KEY, **fields})])


@pytest.mark.parametrize(
    ("method", "message", "words"),
    [
        ("Exchange", b"\xff\xff\xff", "kvpool.proto"),
        ("Exchange", batch(), "no operation"),
        ("Exchange", batch(lookup={}, keys=KEY[1:]), "32 bytes"),
        ("Exchange", batch(lookup={}, keys=KEY * (1 + (1 << 18))), "at most 262144"),
        ("Exchange", batch(lookup={}, namespace_id=b"x"), "namespace_id"),
        ("Exchange", batch(reserve={"lease_ms": 1}), "sizes"),
        ("Exchange", batch(reserve={"lease_ms": 1, "sizes": bytes(4)}), "each size"),
        ("Exchange", batch(reserve={"lease_ms": 1, "sizes": b"\xff" * 4}), "each size"),
        ("Exchange", batch(reserve={"sizes": SIZE}), "lease_ms"),
        ("Exchange", batch(reserve={"lease_ms": 1, "sizes": SIZE, "parent": b"x"}), "parent"),
        ("Exchange", batch(commit={"write_ids": bytes(8)}), "written"),
        ("Exchange", batch(drop={}), "tickets"),
        ("Exchange", pb.RequestBatch(dump_reports=[{"request_id": "a"}]), "hash_bytes"),
        ("Hello", pb.HelloRequest(protocol_version=1, namespaces=[{"id": b"x"}]), "16 bytes"),
        ("Lend", pb.LendRequest(protocol_version=1), "capacity_bytes"),
        ("Report", pb.ReportRequest(traffic=[{"path": 'a"}\n'}]), "unknown path"),
        ("GetDumpReport", pb.GetDumpReportRequest(wait_ms=1 << 30), "at most 600"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_call_is_refused_with_its_reason(call, method, message, words):
    code, details = call(method, message)
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert words in details


def test_another_protocol_version_is_refused_with_both_versions_named(call):
    code, details = call("Hello", pb.HelloRequest(protocol_version=99))
    assert code == grpc.StatusCode.FAILED_PRECONDITION
    assert "version 1" in details and "99" in details


def test_mutated_messages_are_answered_or_refused_and_never_raise_inside_the_master(call):
    rng = random.Random(0)
    valid = batch(reserve={"lease_ms": 1, "sizes": SIZE, "parent": KEY}).SerializeToString()
    codes = set()
    for _ in range(300):
        message = bytearray(valid)
        message[rng.randrange(len(message))] = rng.randrange(256)
        codes.add(call("Exchange", bytes(message))[0])
    assert codes == {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}


@pytest.mark.parametrize(
    # Status takes an empty message, which it does not read.
    "method",
    [name for name in MASTER.methods_by_name if name != "Status"],
)
def test_every_rpc_refuses_a_message_that_does_not_decode(call, method):
    assert call(method, b"\xff\xff\xff") == (
        grpc.StatusCode.INVALID_ARGUMENT,
        "not a message of kvpool.proto",
    )
