"""Tests agents against real daemons that die, freeze or hold damaged bytes."""

import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.pool import free_port, wait_until

from kvpool_client import Agent, PoolUnavailable, PutOutcome
from kvpool_client._common.protocol.messages import commit_request
from kvpool_client._common.system.address import resolve
from kvpool_client._memory.batches import Batch
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result

pytestmark = pytest.mark.slow

STORED = PutOutcome.STORED
by_path = pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])


def reserve(agent, key, value, lease_ms):
    """Reserves a place as a put would, but neither writes nor commits the block."""
    request, batch = agent._request([key]), Batch([value], 1, writable=False)
    request.reserve.sizes, request.reserve.lease_ms = batch.values.stored_sizes(), lease_ms
    return request, agent._ask(request), batch.values


@by_path
@pytest.mark.parametrize("offset", [0, 299_999, 300_015], ids=["first", "last", "checksum"])
def test_one_damaged_byte_makes_a_miss_and_the_key_can_be_put_again(cluster, shared_memory, offset):
    pool, value = cluster.serve("1MB"), np.full(300_000, 7, np.uint8)
    with Agent(pool.address, shared_memory=shared_memory) as agent:
        agent.put(["a"], [value])
        pool.corrupt(offset, 1)
        into = value.copy()
        assert agent.get(["a"], [into]) == [False]
        assert not into.any()
        assert agent.put(["a"], [value]) == [STORED]
    assert pool.status()["failures"]["checksum"] == 1


@by_path
def test_a_late_writer_costs_at_worst_a_miss(cluster, shared_memory):
    pool, size = cluster.serve("64KB"), 60_000
    with Agent(pool.address, shared_memory=shared_memory) as late, Agent(pool.address) as other:
        request, reply, values = reserve(late, "key", b"A" * size, lease_ms=50)
        wait_until(lambda: other.put(["key"], [b"B" * size]) == [STORED])

        assert late._transfers.start(request, reply, values).results() == [Result.MOVED]
        every = np.array([True])
        assert [*late._ask(commit_request(request, reply, every, every)).outcomes] == [pb.EXPIRED]
        into = bytearray(size)
        assert other.get(["key"], [into]) == [False]
        assert into == bytes(size)
        assert pool.status()["used_bytes"] == 0


def test_a_killed_client_leaves_no_lease_reservation_or_node(cluster):
    pool = cluster.serve("1MB")
    script = f"""
from kvpool_client import Agent
from system.test_failures import reserve
agent = Agent({pool.address!r})
agent.put(["read"], [bytes(400_000)])
for _ in range(100):
    agent.get(["read"], [bytearray(400_000)])
reserve(agent, "unfinished", bytes(400_000), lease_ms=600_000)
other = Agent({pool.address!r}, global_segment_size="64KB", socket_dir={str(cluster.socket_dir)!r})
print(flush=True)
input()
"""
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[1],
    }
    with subprocess.Popen([sys.executable, "-c", script], **options) as client:
        assert client.stdout.readline()
        assert len(pool.status()["nodes"]) == 2
        client.kill()
    wait_until(lambda: pool.status()["leased_blocks"] == 0 and len(pool.status()["nodes"]) == 1)
    with Agent(pool.address) as agent:
        wait_until(lambda: agent.put(["unfinished"], [bytes(1_000_000)]) == [STORED])


def test_an_agent_starts_without_a_master_and_joins_it(cluster):
    address = f"127.0.0.1:{free_port()}"
    with Agent(address) as agent:
        with pytest.raises(PoolUnavailable, match="kvpool serve"):
            agent.exists(["a"])
        pool = cluster.serve(listen=address)
        assert agent.put(["a"], [b"x"]) == [STORED]
        pool.kill()
        pool.start()
        assert agent.put(["a"], [b"y"]) == [STORED]
        into = bytearray(1)
        assert agent.get(["a"], [into]) == [True]
        assert into == b"y"


def test_an_agent_tries_each_master_of_a_list(pool):
    with Agent(f"127.0.0.1:{free_port()}, {pool.address}") as agent:
        assert agent.exists(["nothing"]) == [False]


def test_a_frozen_master_raises_and_the_agent_recovers_by_itself(cluster):
    pool = cluster.serve()
    with Agent(pool.address, timeout_s=1.5) as agent:
        agent.put(["a"], [b"x"])
        pool.freeze()
        for call in (agent.exists, lambda keys: agent.put(keys, [b"x"])):
            with pytest.raises(PoolUnavailable):
                call(["a"])
        pool.thaw()
        assert agent.exists(["a"]) == [True]


@pytest.mark.parametrize("protocol", ["tcp", "engine-tcp"])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_lost_node_shows_in_the_keys_results(cluster, protocol, fault):
    if protocol != "tcp":
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
    master = cluster.master()
    node, value = cluster.node(master, "64MB", "--protocol", protocol), b"x" * 8_000_000
    with Agent(master.address, timeout_s=2, shared_memory=False) as agent:
        assert agent.put(["a"], [value]) == [STORED]
        getattr(node, fault)()
        into = bytearray(value)
        assert agent.get(["a"], [into]) == [False]
        assert agent.put(["b"], [value])[0] in (PutOutcome.TRANSFER_FAILED, PutOutcome.NO_NODE)
        wait_until(lambda: agent.exists(["a"]) == [False])

        if fault == "freeze":
            node.thaw()
        else:
            node.start()
        wait_until(lambda: agent.put(["b"], [value]) == [STORED])
        time.sleep(0.2)  # For the bytes of the failed get, if any are still to come.
        assert into == bytes(len(value))


@pytest.mark.parametrize("protocol", ["tcp", "engine-tcp"])
def test_an_idle_agent_drops_its_link_to_a_remote_node_that_died(cluster, protocol):
    if protocol != "tcp":
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
    master = cluster.master()
    node = cluster.node(master, "1MB", "--protocol", protocol)
    with Agent(master.address, shared_memory=False) as agent:
        assert agent.put(["a"], [b"x"]) == [STORED]
        agent._transfers.prune()
        assert agent.paths == {node.name: protocol}
        node.kill()
        wait_until(lambda: not agent.paths)


def run_client(pool, script):
    """Runs a script in a new process, in which `agent` is an agent of the pool."""
    start = f"from kvpool_client import Agent\nagent = Agent({pool.address!r}, 'interrupted')\n"
    ran = subprocess.run([sys.executable, "-c", start + script], capture_output=True, timeout=60)
    assert ran.returncode == 0, ran.stderr.decode()[-2000:]


def test_an_agent_survives_a_keyboard_interrupt_at_every_moment(pool):
    """Python handles a signal when a Python function starts, and when a C function returns."""
    run_client(
        pool,
        """
import itertools, sys
from concurrent.futures import ThreadPoolExecutor

def interrupt(frame, event, _):
    if event in ("call", "c_return") and next(moments) == chosen:
        raise KeyboardInterrupt

agent.put(["a"], [b"x" * 1000])
other_thread = ThreadPoolExecutor(1)
for chosen in itertools.count():
    moments = itertools.count()
    try:
        sys.setprofile(interrupt)
        agent.get(["a"], [bytearray(1000)])
        agent.put([str(chosen)], [b"y"])
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    if next(moments) <= chosen:
        break
    assert other_thread.submit(agent.get, ["a"], [bytearray(1000)]).result(10) == [True]
assert chosen > 100
agent.close()
""",
    )


def test_a_process_exits_cleanly_while_daemon_threads_are_copying(pool):
    script = """
import threading, time
agent.put(["big"], [bytes(8 << 20)])
def read():
    into = bytearray(8 << 20)
    while True:
        agent.get(["big"], [into])
agent._close.atexit = False
for _ in range(4):
    threading.Thread(target=read, daemon=True).start()
time.sleep(0.2)
"""
    for _ in range(5):
        run_client(pool, script)


def test_an_interrupted_put_releases_its_reservations(agent):
    interrupt = mock.patch.object(agent._transfers, "start", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        agent.put(["a"], [b"x"])
    assert agent.put(["a"], [b"x"]) == [STORED]


def test_names_that_do_not_resolve_delay_no_other_node_and_no_caller_for_long(pool, namespace):
    dns_is_back = threading.Event()

    def slow_resolve(address):
        if address.host.endswith(".invalid"):
            dns_is_back.wait()
        return resolve(address._replace(host="127.0.0.1"))

    slow_dns = mock.patch("kvpool_client._transfer.transports.pool.resolve", slow_resolve)
    with slow_dns, Agent(pool.address, namespace, 1.0, shared_memory=False) as agent:
        request, reply, values = reserve(agent, "by name", b"x", lease_ms=60_000)
        reply.nodes[0].host = "node.invalid"
        puts = []
        for segment_id in (1, 2, 3):
            reply.nodes[0].segment_id = segment_id
            puts.append(agent._transfers.start(request, reply, values))
        try:
            assert agent.put(["by address"], [b"x"]) == [STORED]
            wait_until(lambda: all(put.done for put in puts))
            assert [put.results()[0] for put in puts] == [Result.FAILED] * 3
        finally:
            dns_is_back.set()
        wait_until(lambda: agent._transfers.transports.get(reply.nodes[0]).path == "tcp")


def test_the_upkeep_thread_outlives_an_unexpected_error(pool, namespace, caplog):
    with Agent(pool.address, namespace) as agent:
        with mock.patch.object(agent._transfers, "prune", side_effect=OSError) as prune:
            wait_until(lambda: prune.call_count >= 2)
        assert "failed in the background" in caplog.text
