"""Tests of a node's name, its disks, its start, its choice of a master, and its stop."""

import concurrent.futures
import os
import queue
import resource
import socket
import sys
import time
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc
from support.blocks import count_hits, names, put_all
from support.daemon_logs import LoggedDaemons, http_get
from support.pool import free_port, run_kvpool, wait_until

from kvpool_client import Agent, ConfigError
from kvpool_client._common.config.settings import NodeSettings, Settings
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_client._common.system.address import parse_addresses
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto import kvpool_pb2_grpc
from kvpool_server.node.naming import claimed_name
from kvpool_server.node.session import manager, stream
from kvpool_server.node.session.state import LentSegment
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.ledger import Ledger

slow = pytest.mark.slow
ENDLESS_ALLOCATION = """
import os, sys, time
from kvpool_server.cli import main

os.posix_fallocate = lambda *_: print("allocating", flush=True) or time.sleep(600)
sys.exit(main(sys.argv[1:]))
"""


class ScriptedMaster(kvpool_pb2_grpc.MasterServicer):
    """A gRPC server that answers a session's first message, and then only records the others."""

    def __init__(self, leads=True, lets_join=True):
        self.num_sessions = 0
        self.last_messages = queue.SimpleQueue()  # Of each session that has ended.
        self._lets_join = lets_join
        self.health = health.HealthServicer()
        self.lead(leads)
        self.server = grpc.server(concurrent.futures.ThreadPoolExecutor(8))
        kvpool_pb2_grpc.add_MasterServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def lead(self, leads):
        self._leads = leads
        self.health.set(SERVICE, "SERVING" if leads else "NOT_SERVING")

    def Lend(self, messages, context):
        message = next(messages)
        self.num_sessions += 1
        if not self._leads:
            context.abort(grpc.StatusCode.UNAVAILABLE, "this master is on standby")
        yield pb.Orders(has_inventory=self._lets_join)
        try:
            for message in messages:
                if message.leaving:
                    yield pb.Orders(may_leave=True)
        finally:
            self.last_messages.put(message)


@pytest.fixture
def scripted(request):
    def start(**options):
        master = ScriptedMaster(**options)
        request.addfinalizer(lambda: master.server.stop(None))
        return master

    return start


@pytest.fixture
def lend(request):
    """Runs one segment's sessions in this process. Its `dials` lists the channels it opened."""

    def start(*addresses):
        dials = []

        def dial(address):
            dials.append(str(address))
            return open_channel(address, Tls())

        session = manager.SessionManager(
            LentSegment(pb.Node(segment_id=1), Ledger()),
            {1: SimpleNamespace(is_stuck=False)},
            parse_addresses("master", ",".join(addresses)),
            dial,
            FileErrors(),
        )
        request.addfinalizer(session.close)
        session.dials = dials
        return session

    return start


@pytest.fixture
def daemons(tmp_path):
    with LoggedDaemons(tmp_path) as daemons:
        yield daemons


def test_default_names_differ_between_live_nodes_and_do_not_depend_on_their_order(tmp_path):
    def claim(host="10.0.0.7", port=0, **settings):
        return claimed_name(
            NodeSettings(**settings), Settings(socket_dir=str(tmp_path)), host, port
        )

    with claim(disk="/a,/b") as a, claim(disk="/c") as b, claim(disk="/c") as twin:
        assert twin == f"{b}-2" and a != b
        with claim(numa_node=1) as numa, claim("fd00::7") as ipv6, claim(port=7453) as fixed:
            assert numa.startswith("10.0.0.7:numa1-") and fixed == "10.0.0.7:7453"
            assert ipv6.rpartition(":")[0] == "[fd00::7]"
    with claim(disk="/c", segment_size=1) as again_b, claim(disk="/b,/a") as again_a:
        assert (again_a, again_b) == (a, b)
    chosen = f"gpu-7:{os.getpid()}"
    with claim(node_name=chosen) as name, pytest.raises(ConfigError, match="its own --node-name"):
        assert name == chosen
        claim(node_name=chosen).__enter__()


@slow
def test_a_killed_node_keeps_its_name_and_the_blocks_of_its_reordered_disks(cluster, tmp_path):
    master, keys = cluster.master(), names("key", 20)
    first, second = tmp_path / "first", tmp_path / "second"
    node = cluster.node(master, "8MB", "--disk", f"file://{first}/", "--disk-size=8MB")
    with Agent(master.address, timeout_s=20) as agent:
        put_all(agent, keys)
        node.stop()
        flags = ("--disk-size=8MB", "--disk")
        node = cluster.node(master, "8MB", *flags, f"file://{first}/,file://{second}/")
        node.kill()
        again = cluster.node(master, "8MB", *flags, f"{second},{first}")
        wait_until(lambda: [row["name"] for row in master.status()["disks"]] == [node.name] * 2)
        assert again.name == node.name and "16.0 MiB of disk" in again.banner
        wait_until(lambda: count_hits(agent, keys) == len(keys))
    undo = run_kvpool("drain", "127.0.0.1", "--undo", "--master", master.address)
    assert undo.returncode == 0


@slow
def test_a_daemon_that_is_still_allocating_is_healthy_and_stops_at_sigterm(daemons, tmp_path):
    master_http, node_http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    serve = daemons.start(
        *("serve", "--listen=127.0.0.1:0", "--segment-size=4MB", "--socket-dir", tmp_path),
        *("--metrics-listen", master_http, "--health-listen", node_http),
        program=[sys.executable, "-c", ENDLESS_ALLOCATION],
    )
    serve.wait_for("allocating")
    assert [http_get(address, "/healthz")[0] for address in (master_http, node_http)] == [200] * 2
    assert http_get(node_http, "/readyz")[0] == 503
    serve.process.terminate()
    assert serve.process.wait(20) == 0


@slow
@pytest.mark.parametrize("has_joined", [True, False])
def test_each_segment_ends_a_clean_stop_with_leaving(scripted, daemons, tmp_path, has_joined):
    master = scripted(lets_join=has_joined)
    node = daemons.start(
        *("node", "--master", master.address, "--segment-size=1MB", "--socket-dir", tmp_path),
        *("--stop-timeout=0", "--disk", tmp_path / "disk", "--disk-size=1MB"),
    )
    wait_until(lambda: master.num_sessions == 2)
    node.process.terminate()
    assert [master.last_messages.get(timeout=20).leaving for _ in range(2)] == [True, True]
    assert node.process.wait(20) == 0


@slow
def test_an_embedded_node_says_leaving_when_its_parent_is_killed(scripted, daemons, tmp_path):
    master = scripted()
    program = f"""
import time
from kvpool_client._agent.embedded_node import EmbeddedNode
from kvpool_client._common.config.settings import Settings
node = EmbeddedNode(Settings("{master.address}", socket_dir="{tmp_path}"), 1 << 20)
print("started", flush=True)
time.sleep(60)
"""
    parent = daemons.start(program=[sys.executable, "-c", program])
    parent.wait_for("started")
    parent.process.kill()
    assert master.last_messages.get(timeout=20).leaving


@slow
def test_a_node_stays_with_a_silent_leader_until_another_master_leads(scripted, lend, monkeypatch):
    monkeypatch.setattr(stream, "_ASK_OTHERS_AFTER_S", 0.1)
    leader, standby = scripted(), scripted(leads=False)
    session = lend(leader.address, standby.address)
    wait_until(lambda: standby.address in session.dials)
    time.sleep(0.5)
    assert (leader.num_sessions, standby.num_sessions, session.is_lending) == (1, 0, True)
    standby.lead(True)
    assert not leader.last_messages.get(timeout=20).leaving
    wait_until(lambda: standby.num_sessions == 1 and session.is_lending)


@slow
def test_a_dead_stream_is_replaced_if_its_master_answers_elsewhere(scripted, lend, monkeypatch):
    monkeypatch.setattr(stream, "_SILENT_AFTER_S", 0.2)
    monkeypatch.setattr(stream, "_STALE_AFTER_S", 0.2)
    master = scripted()
    lend(master.address)
    assert wait_until(lambda: master.num_sessions > 1)


@slow
def test_a_node_without_a_leader_opens_no_more_channels_until_one_appears(scripted, lend):
    standby = scripted(leads=False)
    session = lend(f"127.0.0.1:{free_port()}", standby.address)
    wait_until(lambda: len(session.dials) == 2)
    time.sleep(0.6)
    assert session.dials == [standby.address] * 2  # One session, and then one for every question.
    standby.lead(True)
    wait_until(lambda: session.is_lending)


@slow
def test_a_daemon_out_of_descriptors_says_so_once_and_recovers(daemons, tmp_path):
    grpc_port, http_port, data_port = ports = [free_port() for _ in range(3)]
    serve = daemons.start(
        *("serve", "--segment-size=1MB", "--socket-dir", tmp_path),
        *(f"--listen=127.0.0.1:{grpc_port}", f"--metrics-listen=127.0.0.1:{http_port}"),
        f"--data-listen=127.0.0.1:{data_port}",
    )
    serve.wait_for("kv-transfer-config")
    pid = serve.process.pid

    def cpu_ticks():
        with open(f"/proc/{pid}/stat") as stat:
            return sum(map(int, stat.read().split()[13:15]))

    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    callers = [socket.create_connection(("127.0.0.1", port)) for port in ports * 2]
    serve.wait_for("out of file descriptors")
    before = cpu_ticks()
    time.sleep(1.2)
    assert cpu_ticks() - before < os.sysconf("SC_CLK_TCK") / 4  # A spin would take a whole core.
    assert [serve.log().count(words) for words in ("out of file", "cannot accept")] == [1, 1]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    for caller in callers:
        caller.close()
    assert http_get(f"127.0.0.1:{http_port}", "/healthz")[0] == 200
    with Agent(f"127.0.0.1:{grpc_port}", timeout_s=20, shared_memory=False) as agent:
        put_all(agent, ["key"])
