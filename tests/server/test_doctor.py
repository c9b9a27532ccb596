"""Tests `kvpool doctor` on healthy pools and on faulty ones."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess

import pytest
from support.pool import free_port, run_kvpool, wait_until

from kvpool_client import Agent
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_server.cli import main
from kvpool_server.doctor import host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("wait_out_a_slow_host")]


@pytest.fixture(autouse=True)
def restore_the_log_level(caplog):
    caplog.set_level("NOTSET", "kvpool_client")


@pytest.fixture
def doctor(capsys):
    """Runs the command, and returns whether all passed and the findings by the check's name."""

    def run(address, *flags):
        code = main(["doctor", "--json", "--master", address, *map(str, flags)])
        document = json.loads(capsys.readouterr().out)
        assert code == (0 if document["ok"] else 1)
        assert all(bool(row["fix"]) == (row["state"] != "ok") for row in document["checks"])
        return document["ok"], {row["check"]: row for row in document["checks"]}

    return run


def test_each_node_is_measured_by_the_transport_in_use(cluster, doctor, tmp_path, monkeypatch):
    pool = cluster.serve("8MB", "--disk", tmp_path / "disk", "--disk-size", "16MB")
    other = cluster.node(pool, "4KB", "--socket-dir", tmp_path / "elsewhere")
    wait_until(lambda: [len(pool.status()[part]) for part in ("nodes", "disks")] == [2, 1])
    monkeypatch.setenv("KVPOOL_GLOBAL_SEGMENT_SIZE", "1MB")
    is_ok, checks = doctor(pool.address, "--socket-dir", cluster.socket_dir)
    near, far = checks[f"node {pool.name}"], checks[f"node {other.name}"]
    assert is_ok and near["state"] == checks[f"disk {pool.name}"]["state"] == "ok"
    assert near["detail"].startswith("by shm") and "ms a round trip" in near["detail"]
    assert far["state"] == "warn" and "on this host, but by tcp" in far["detail"]
    assert "came back intact from 2 nodes" in checks["put and get"]["detail"]
    status = pool.status()
    assert (status["blocks"], status["used_bytes"], len(status["nodes"])) == (0, 0, 2)
    assert not any(status["failures"].values())


def test_the_doctor_tries_a_full_pool_and_leaves_no_trace(cluster, doctor, monkeypatch):
    pool, keys = cluster.serve("8MB"), [str(n) for n in range(200)]
    with Agent(pool.address, timeout_s=10) as agent:
        for key in keys:
            agent.put([key], [key.encode().ljust(65536)])
        held = [key for key, is_held in zip(keys, agent.exists(keys), strict=True) if is_held]
    pool.wait_until_rebuilt()
    wait_until(lambda: not pool.status()["leased_blocks"])
    with Agent(pool.address, timeout_s=10) as agent:
        before = pool.status()
        for shared_memory in ("true", "false"):
            monkeypatch.setenv("KVPOOL_SHARED_MEMORY", shared_memory)
            is_ok, checks = doctor(pool.address)
            assert is_ok and "came back intact" in checks["put and get"]["detail"]
        assert before["evictions"] > 0 and pool.status() == before
        assert all(agent.get(held, [bytearray(65536) for _ in held]))


def test_a_pool_with_no_free_byte_is_tried_at_the_cost_of_one_block(cluster, doctor):
    pool = cluster.serve("64KB")
    with Agent(pool.address, timeout_s=10) as agent:
        agent.put([*"abcd"], [bytes(16384 - 8)] * 4)
        assert pool.status()["used_bytes"] == 65536
        assert "after one eviction" in doctor(pool.address)[1]["put and get"]["detail"]
        assert "eviction" not in doctor(pool.address)[1]["put and get"]["detail"]
        assert agent.exists([*"abcd"]) == [True, True, True, False]


def test_an_older_master_is_tried_with_a_real_block(cluster, doctor, monkeypatch):
    monkeypatch.setattr(MasterClient, "lends_scratch", lambda _: False)
    pool = cluster.serve("8MB")
    assert "came back intact" in doctor(pool.address)[1]["put and get"]["detail"]
    assert pool.status()["blocks"] == 1


def test_a_pause_is_named_and_not_taken_for_a_fault(cluster, doctor, capsys):
    pool = cluster.serve("8MB")
    for operation, words in (("loads", "pause loads --undo"), ("saves", "pause both --undo")):
        assert main(["pause", operation, "--master", pool.address]) == 0
        capsys.readouterr()
        is_ok, checks = doctor(pool.address)
        assert is_ok and words in checks["put and get"]["fix"]


def test_the_doctor_fails_without_a_node_and_for_a_silent_or_unreachable_one(cluster, doctor):
    master = cluster.master()
    is_ok, checks = doctor(master.address)
    assert not is_ok and "kvpool node" in checks["nodes"]["fix"]

    misnamed = cluster.node(master, "2MB", "--advertise=127.0.0.2", "--data-listen=127.0.0.1:0")
    silent = cluster.node(master, "2MB")

    def are_up():
        return {row["name"]: row["up"] for row in master.status()["nodes"]}

    wait_until(lambda: len(are_up()) == 2)
    silent.freeze()
    wait_until(lambda: are_up() == {misnamed.name: True, silent.name: False})
    is_ok, checks = doctor(master.address, "--socket-dir", "/nowhere")
    assert not is_ok and "--advertise" in checks[f"node {misnamed.name}"]["fix"]
    assert "does not hear" in checks[f"node {silent.name}"]["detail"]
    assert "TRANSFER_FAILED" in checks["put and get"]["detail"]


def test_without_a_master_the_host_is_still_checked(capsys):
    assert main(["doctor", "--master", f"127.0.0.1:{free_port()}"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("FAIL  master") and "kvpool serve" in lines[1]
    assert any(line.startswith("OK    libraries") for line in lines)


@pytest.mark.skipif(os.path.exists("/dev/infiniband"), reason="this host has RDMA")
def test_rdma_needs_a_device_and_locked_memory():
    prefix = ["prlimit", "--memlock=65536"]
    if not os.geteuid():
        prefix += ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]
    if not shutil.which("prlimit") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("prlimit and setpriv cannot limit locked memory here")
    flags = ("--master", f"127.0.0.1:{free_port()}", "--protocol", "rdma")
    output = run_kvpool("doctor", *flags, prefix=prefix).stdout
    assert "FAIL  locked memory: limited to 64.0 KiB" in output and "IPC_LOCK" in output
    assert "FAIL  libraries" in output and "no RDMA device" in output


def test_the_doctor_reads_through_the_transfer_engine(tmp_path):
    if not importlib.util.find_spec("mooncake"):
        pytest.skip("the Transfer Engine is not installed")
    if subprocess.run("unshare --net ip link set lo up", shell=True).returncode:
        pytest.skip("it listens on every interface, and no network namespace can be made")
    script = """ip link set lo up
        "$@" serve --segment-size 16MB --protocol engine-tcp --parent-pid $$ | {
            read -r banner; "$@" doctor; kill $$; }"""
    settings = {"KVPOOL_SHARED_MEMORY": "false", "KVPOOL_SOCKET_DIR": str(tmp_path)}
    output = run_kvpool(prefix=["unshare", "--net", "sh", "-c", script, "-"], **settings).stdout
    assert ": by engine-tcp" in output and "came back intact" in output and "FAIL" not in output


def test_sizes_that_this_host_cannot_hold_are_reported(tmp_path):
    _, too_small, no_room = host.check_shared_memory(900 << 40, str(tmp_path), 900 << 50)
    assert (too_small.state, no_room.state) == ("fail", "warn")
    assert "not enough memory" in no_room.fix


@pytest.mark.parametrize(("version", "state"), [("0.35.1+cu130", "ok"), ("0.3.5", "fail")])
def test_the_version_of_vllm_is_checked(monkeypatch, version, state):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    assert host.check_vllm().state == state
