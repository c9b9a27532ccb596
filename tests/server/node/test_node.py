"""Tests of a node's memory segment, its start and stop, and its data port."""

import errno
import mmap
import os
import socket
import subprocess
import sys

import psutil
import pytest
from support.pool import open_files, run_kvpool, wait_until

from kvpool_client import Agent, ConfigError, PutOutcome
from kvpool_client._common.protocol import wire
from kvpool_server.node.storage.limits import check_room
from kvpool_server.node.storage.mapping import HUGE_PAGE_BYTES, SharedMapping
from kvpool_server.node.storage.memory import MemorySegment

MB = 1 << 20
TCP_REPAIR = 19  # A socket in this mode closes without sending a packet.


def host_with(root, files):
    """Write stand-ins for files of /proc and /sys under `root`, and return it."""
    for name, text in {"proc/meminfo": "MemAvailable: 8000000 kB", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": "MemAvailable: 65536 kB"},
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 100 * MB,
            "sys/fs/cgroup/pod/memory.current": 46 * MB,
            "sys/fs/cgroup/pod/memory.stat": f"inactive_file {10 * MB}\nshmem {30 * MB}",
        },
        {
            "proc/self/cgroup": "4:memory:/hidden\n3:cpu:/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 64 * MB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 0,
        },
    ],
    ids=["host", "cgroup v2", "cgroup v1"],
)
def test_a_segment_past_a_limit_is_refused_with_the_needed_and_free_bytes(tmp_path, files):
    root = host_with(tmp_path, files)
    check_room(48 * MB, root)
    with pytest.raises(ConfigError, match=rf"{128 * MB} bytes.* has {64 * MB} bytes"):
        check_room(128 * MB, root)


def test_running_out_of_pages_is_a_start_up_error_that_leaks_nothing(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_segments():
        return {fd for fd, name in open_files(os.getpid()).items() if "memfd:kvpool" in name}

    of_other_tests = open_segments()
    monkeypatch.setattr(os, "posix_fallocate", no_space)
    with pytest.raises(ConfigError, match=f"{128 * MB} bytes: No space left"):
        MemorySegment(128 * MB)
    assert open_segments() <= of_other_tests


@pytest.mark.slow
def test_making_segments_never_unmaps_what_another_thread_has_mapped():
    """Where there are no huge pages, each segment begins with a mapping that fails."""
    script = """
import mmap, threading
from kvpool_server.node.storage.memory import MemorySegment

def make():
    for _ in range(200):
        MemorySegment(4 << 20).close()

(maker := threading.Thread(target=make)).start()
while maker.is_alive():
    for pages in [mmap.mmap(-1, 1 << 20) for _ in range(32)]:
        pages[0] = 1
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_closing_a_mapping_twice_leaves_its_successor_alone():
    segment = MemorySegment(4 * MB)
    first = SharedMapping(segment.fd, 4 * MB)
    first.close()
    second = SharedMapping(segment.fd, 4 * MB)
    first.close()
    assert second.advise(mmap.MADV_NORMAL, 0, 4 * MB)
    assert second.address % HUGE_PAGE_BYTES == 0
    second.close()
    segment.close()


@pytest.mark.slow
def test_five_kills_leave_no_memory_or_socket_behind(cluster):
    master = cluster.master()
    node = cluster.node(master, "48MB")

    def mapped_segments():
        with open("/proc/self/maps") as maps:
            return {line.split()[4] for line in maps if "memfd:kvpool" in line}

    before = mapped_segments()
    with Agent(master.address) as agent:
        for number in range(5):
            node.kill()
            node.start()
            assert agent.put([str(number)], [bytes(47 * MB)]) == [PutOutcome.STORED]
            assert agent.paths[node.name] == "shm"
        wait_until(lambda: len(mapped_segments() - before) == 1)
    assert len(list(cluster.socket_dir.iterdir())) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--segment-size", "900TB"], "not enough memory"),
        (["--listen", "{master}"], "already in use"),
        (["--metrics-listen", "{master}"], "already in use"),
        (["--advertise", "127.0.0.1:9000"], "a host alone"),
        (["--protocol", "ascend"], "te-npu"),
        (["--socket-dir", "/dev/null/sockets"], "--socket-dir"),
    ],
)
@pytest.mark.slow
def test_serve_refuses_to_start_and_says_why(pool, tmp_path, flags, words):
    usual = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", "--segment-size", "1MB"]
    flags = [flag.format(master=pool.address) for flag in flags]
    ran = run_kvpool("serve", *usual, "--socket-dir", tmp_path, *flags)
    assert ran.returncode == 2
    assert words in ran.stderr
    assert "Traceback" not in ran.stderr


@pytest.mark.slow
def test_sigterm_ends_serve_cleanly(cluster):
    pool = cluster.serve()
    pool.process.terminate()
    assert pool.process.wait(10) == 0
    assert not list(cluster.socket_dir.iterdir())


def test_the_data_port_hangs_up_on_a_bad_request_and_changes_nothing(cluster):
    pool = cluster.serve("1MB")
    with Agent(pool.address, shared_memory=False) as agent:
        agent.put(["a"], [b"safe"])
        request = agent._request(["a"])
        request.locate.SetInParent()
        node = agent._ask(request).nodes[0]
        for segment_id, place in [(node.segment_id ^ 1, (0, 4)), (node.segment_id, (MB - 2, 4))]:
            with socket.create_connection((node.host, node.port), 5) as connection:
                header = wire.REQUEST.pack(wire.MAGIC, wire.WRITE, 1, segment_id)
                connection.sendall(
                    wire.padded(header + wire.RANGE.pack(*place)) + wire.padded(b"evil")
                )
                with pytest.raises(ConnectionResetError):
                    connection.recv(1)
        assert agent.get(["a"], [bytearray(4)]) == [True]


@pytest.mark.slow
def test_a_node_closes_a_connection_whose_reset_was_lost(cluster):
    master = cluster.master()
    node = cluster.node(master, "1MB")
    host, port = wait_until(lambda: master.status()["nodes"])[0]["address"].split(":")
    pid = node.process.pid

    def accepted_from(client):
        connections = psutil.Process(pid).net_connections("tcp")
        return next((c for c in connections if c.raddr == client.getsockname()), None)

    # The node opens and closes other files meanwhile, so a count of descriptors would not do.
    with socket.create_connection((host, int(port))) as client:
        accepted = wait_until(lambda: accepted_from(client))
        nodes_end = open_files(pid)[accepted.fd]
        try:
            client.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        except PermissionError:
            pytest.skip("closing a socket silently needs root")
    wait_until(lambda: nodes_end not in open_files(pid).values(), 2 * wire.PROBE_S)
