"""Tests of an agent's child processes: its embedded node, and workers that are forked from it."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.pool import wait_until

from kvpool_client import Agent, PutOutcome

pytestmark = pytest.mark.slow

# Forks workers that each make an agent, and prints how each one's get ended.
FORKS = """
import os, signal, socket, sys, threading, time
from kvpool_client import Agent, PoolUnavailable
master, namespace, case = sys.argv[1:]

def fork_a_worker():
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(20)
    try:
        with Agent(master, namespace, 10) as own:
            print(own.get(["key"], [bytearray(5)]), flush=True)
    except PoolUnavailable as error:
        print(error, flush=True)
    os._exit(0)

def call_for_ever(agent):
    while True:
        agent.exists(["key"])

for _ in range(15 if case == "closed" else 0):
    with Agent(master, namespace, 10) as agent:
        agent.put(["key"], [b"value"])
    fork_a_worker()
agent = Agent(master, namespace, 10)
agent.put(["key"], [b"value"])
if case == "busy":
    threading.Thread(target=call_for_ever, args=[agent], daemon=True).start()
    for _ in range(15):
        fork_a_worker()
if case == "waiting":
    silent = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{silent.getsockname()[1]}"
    threading.Thread(target=Agent, args=[address, namespace, 60], daemon=True).start()
    connection = silent.accept()
if case in ("waiting", "unsupported"):
    fork_a_worker()
os._exit(0)
"""


def run_forks(pool, namespace, case, **environment):
    command = [sys.executable, "-c", FORKS, pool.address, namespace, case]
    text = subprocess.check_output(command, text=True, timeout=120, env=os.environ | environment)
    return text.splitlines()


@pytest.mark.parametrize("case", ["closed", "busy"])
def test_a_forked_worker_reads_its_parents_block(pool, namespace, case):
    assert run_forks(pool, namespace, case) == ["[True]"] * 15


def test_a_worker_whose_fork_broke_grpc_gets_an_error_that_says_so(pool, namespace):
    [during_a_call] = run_forks(pool, namespace, "waiting")
    assert "forked during another thread's call" in during_a_call
    [unsupported] = run_forks(pool, namespace, "unsupported", GRPC_ENABLE_FORK_SUPPORT="0")
    assert "forked with GRPC_ENABLE_FORK_SUPPORT" in unsupported


def test_an_embedded_node_logs_to_its_parent_and_is_restarted_under_its_name(
    cluster, caplog, monkeypatch
):
    # A connector in an earlier test may have handed this logger to vLLM.
    monkeypatch.setattr(logging.getLogger("kvpool_client"), "parent", logging.root)
    caplog.set_level(logging.INFO, "kvpool_client")
    monkeypatch.setenv("KVPOOL_NUMA_NODE", "0")
    master = cluster.master()
    settings = {"global_segment_size": "2MB", "socket_dir": cluster.socket_dir}
    with Agent(master.address, timeout_s=20, advertise="127.0.0.2", **settings) as agent:
        [first] = wait_until(agent._master.list_nodes)
        assert first.host == "127.0.0.2"
        assert "embedded node ignores numa_node" in caplog.text
        os.kill(agent._upkeep._embedded_node._process.pid, signal.SIGKILL)
        wait_until(lambda: caplog.text.count("embedded node: lending memory") == 2)
        assert "embedded node was killed by signal 9" in caplog.text
        assert [node.name for node in agent._master.list_nodes()] == [first.name]
        assert agent.put(["key"], [b"value"]) == [PutOutcome.STORED]
        pid = agent._upkeep._embedded_node._process.pid
    assert not Path(f"/proc/{pid}").exists()
    assert caplog.text.count("It restarts") == 1


def test_a_shared_file_that_names_another_host_stops_no_node(cluster, tmp_path, caplog):
    (path := tmp_path / "mooncake.json").write_text('{"local_hostname": "192.0.2.99"}')
    master = cluster.master()
    cluster.node(master, "1MB", "--config", path)
    with Agent(master.address, timeout_s=20, config=path, global_segment_size="1MB"):
        assert len(master.status()["nodes"]) == 2
    assert "not an address of this host" in caplog.text
