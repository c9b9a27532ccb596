"""Tests of a node's disk segment: its I/O, its files, restarts, and disks that fail."""

import itertools
import os
import random
import resource
import shutil
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
from support.blocks import count_hits, names, put_all
from support.pool import run_kvpool, wait_until

from kvpool_client import Agent
from kvpool_server.node.storage.disk import DiskSegment
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.segment_files import SegmentFiles

FIXTURE = Path(__file__).parents[2] / "fixtures/disk-v1"


def open_disk(folder, size_bytes):
    return DiskSegment(SegmentFiles(folder, "disk", 0), size_bytes, FileErrors())


def serve_with_disk(cluster, folder, memory="1MB", disk="16MB", **options):
    return cluster.serve(memory, "--disk", folder, "--disk-size", disk, **options)


def put_and_wait_for_disk(pool, agent, keys):
    """Put the keys in batches that fit in memory, so that each is on disk before it is evicted."""
    for first in range(0, len(keys), 50):
        batch = keys[first : first + 50]
        saved = pool.status()["disk_blocks"] + len(batch)
        put_all(agent, batch)
        wait_until(lambda saved=saved: pool.status()["disk_blocks"] == saved)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_direct_io_moves_ranges_of_any_size_and_order(tmp_path, seed):
    rng, size = random.Random(seed), 24 << 20
    disk = open_disk(tmp_path, size)
    contents = rng.randbytes(size)
    cuts = sorted({0, size, *(4096 * rng.randrange(size // 4096) for _ in range(4**seed))})
    ranges = [(start, end - start) for start, end in itertools.pairwise(cuts)]
    rng.shuffle(ranges)
    source = memoryview(b"".join(contents[at : at + count] for at, count in ranges))

    def fill(pieces):
        nonlocal source
        for piece in pieces:
            piece[:], source = source[: len(piece)], source[len(piece) :]

    disk.write(ranges, fill)
    starts = [rng.randrange(size - 1) for _ in range(20)]
    ranges = [(at, min(size - at, rng.choice([1, 8, 5000, 70_000, 9 << 20]))) for at in starts]
    read = b"".join(b"".join(pieces) for pieces in disk.read(ranges, is_urgent=True))
    assert read == b"".join(contents[at : at + count] for at, count in ranges)


@pytest.mark.slow
def test_a_disk_is_stuck_for_as_long_as_a_read_hangs(tmp_path):
    disk = open_disk(tmp_path, 4096)
    released = threading.Event()
    with mock.patch("os.preadv", lambda *_: released.wait() and 4096):
        reading = threading.Thread(target=list, args=[disk.read([(0, 1)], is_urgent=True)])
        reading.start()
        wait_until(lambda: disk.is_stuck)
        released.set()
        reading.join()
    assert not disk.is_stuck


@pytest.mark.slow
def test_blocks_past_the_memory_come_back_from_disk_even_after_a_kill(cluster, tmp_path):
    pool, keys = serve_with_disk(cluster, tmp_path / "disk"), names("key", 400)
    with Agent(pool.address, timeout_s=10, shared_memory=False) as agent:
        put_and_wait_for_disk(pool, agent, keys)
        assert pool.status()["evictions"] > 250
        assert count_hits(agent, keys) == 400
        pool.wait_until_logged()
        pool.kill()
        pool.start()
        wait_until(lambda: count_hits(agent, keys[:30]) == 30)
        wait_until(lambda: pool.status()["blocks"] == 30)  # A hit brings a block back to memory.
        assert count_hits(agent, keys) == 400

        assert run_kvpool("purge", "default", "--master", pool.address).returncode == 0
        pool.kill()
        pool.start()
        assert pool.status()["recovered_blocks"] == 0
    assert not any(pool.status()["failures"].values())


@pytest.mark.slow
@pytest.mark.parametrize("master_is", ["settled", "new"])
def test_sigterm_first_writes_out_what_memory_holds(cluster, tmp_path, master_is):
    master, keys = cluster.master(), names("key", 2000)
    node = cluster.node(master, "64MB", "--disk", tmp_path / "disk", "--disk-size", "64MB")
    with Agent(master.address, timeout_s=10) as agent:
        master.wait_until_rebuilt()
        # For a while only the first megabyte can be written, so most blocks stay unsaved.
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (1 << 20, -1))
        put_all(agent, keys)
        wait_until(
            lambda: master.status()["failures"]["copy"] + master.status()["disk_blocks"] == 2000
        )
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        assert master.status()["disk_blocks"] < 100
        if master_is == "new":
            master.wait_until_logged()
            master.kill()
            master.start()
            wait_until(lambda: master.status()["blocks"] == 2000 and master.status()["disks"])
        node.stop()
        node.start()
        master.wait_until_rebuilt()
        assert count_hits(agent, keys) == 2000


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False], ids=["read buffer", "tcp"])
def test_blocks_of_any_size_come_from_a_disk_and_a_frozen_one_is_a_miss(
    cluster, tmp_path, shared_memory
):
    master, sizes = cluster.master(), {1: 3000, 4090: 20, 300_000: 20, 20_000_000: 1}
    node = cluster.node(master, "64MB", "--disk", tmp_path / "disk", "--disk-size", "64MB")

    def read_buffers():
        return Path("/proc/self/maps").read_text().count("memfd:read_buffer")

    with Agent(master.address, timeout_s=3, shared_memory=shared_memory) as agent:
        for size, count in sizes.items():
            put_all(agent, names(size, count), size)
        put_all(agent, ["last"])
        node.stop()
        node.start()
        master.wait_until_rebuilt()
        for size, count in sizes.items():
            assert count_hits(agent, names(size, count), size) == count
        assert bool(read_buffers()) == shared_memory
        node.freeze()
        assert count_hits(agent, ["last"]) == 0
        wait_until(lambda: not read_buffers())
        node.thaw()
        wait_until(lambda: count_hits(agent, ["last"]))
    assert master.status()["failures"]["checksum"] == 0


@pytest.mark.slow
def test_a_disk_that_joins_later_takes_what_memory_holds(cluster, tmp_path):
    pool = cluster.serve()
    with Agent(pool.address, timeout_s=10) as agent:
        put_all(agent, names("key", 100))
    cluster.node(pool, "1MB", "--disk", tmp_path / "disk", "--disk-size", "16MB")
    wait_until(lambda: pool.status()["disk_blocks"] == 100)


def test_readers_that_stall_hold_up_no_other(tmp_path):
    disk = open_disk(tmp_path, 4096)
    stalled = [disk.read([(0, 3)], is_urgent=True) for _ in range(40)]
    assert [bytes(next(reader)[0]) for reader in stalled] == [bytes(3)] * 40


def test_nodes_of_different_sizes_find_their_own_files_in_any_order(tmp_path):
    for number, size in enumerate((9000, 100)):
        (tmp_path / f"disk-{number}.blocks").write_bytes(bytes(size))
    chosen = [SegmentFiles(tmp_path, "disk", size).blocks_path.name for size in (100, 9000, 100)]
    assert chosen == ["disk-1.blocks", "disk-0.blocks", "disk-2.blocks"]


@pytest.mark.slow
def test_sigterm_does_not_wait_past_its_deadline_for_a_frozen_master(cluster, tmp_path):
    master = cluster.master()
    node = cluster.node(
        master, "1MB", "--disk", tmp_path, "--disk-size", "1MB", "--stop-timeout", 0.2
    )
    master.freeze()
    node.stop()
    assert not list(cluster.socket_dir.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("size", ["64KB", "1MB"])
def test_a_disk_in_format_1_opens_with_all_its_blocks(cluster, tmp_path, size):
    """The fixture must never be regenerated: it stands for the disks that users have."""
    pool = serve_with_disk(cluster, shutil.copytree(FIXTURE, tmp_path / "disk"), disk=size)
    with Agent(pool.address, "fixture") as agent:
        wait_until(lambda: count_hits(agent, names("small", 4), 100) == 3)
        assert agent.exists(names("small", 4)) == [True, True, False, True]  # One was purged.
        assert count_hits(agent, names("large", 3), 9000) == 3


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["bytes", "cut short", "ledger"])
def test_a_corrupt_disk_costs_misses_and_a_metric(cluster, tmp_path, damage):
    pool, keys = serve_with_disk(cluster, tmp_path / "disk"), names("key", 100)
    with Agent(pool.address, timeout_s=10) as agent:
        put_and_wait_for_disk(pool, agent, keys)
        pool.stop()
        name = "disk-0.ledger" if damage == "ledger" else "disk-0.blocks"
        if damage != "cut short":
            with open(tmp_path / "disk" / name, "r+b") as file:
                file.seek(200)
                file.write(b"rot")
        pool.start()
        if damage == "cut short":
            os.truncate(tmp_path / "disk" / name, 60 * 12288)
        pool.wait_until_rebuilt()
        assert count_hits(agent, keys) == {"bytes": 99, "cut short": 60, "ledger": 0}[damage]
        wait_until(lambda: pool.status()["failures"]["checksum" if damage == "bytes" else "disk"])
        put_all(agent, names("new", 10))
        assert count_hits(agent, names("new", 10)) == 10


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "read-only", "failing writes"])
def test_an_unwritable_disk_stops_no_put(cluster, tmp_path, fault):
    options = {"read-only": "ro", "full": "size=1m", "failing writes": "size=32m"}[fault]
    script = f'mount -t tmpfs -o {options} none {tmp_path}/disk && exec "$@"'
    prefix = ("unshare", "--mount", "sh", "-c", script, "-")
    (tmp_path / "disk").mkdir()
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("mounting a tmpfs needs root")
    pool, old = (
        serve_with_disk(cluster, tmp_path / "disk", "640KB", prefix=prefix),
        names("old", 64),
    )
    if fault == "failing writes":
        resource.prlimit(pool.process.pid, resource.RLIMIT_FSIZE, (0, 0))
    with Agent(pool.address, timeout_s=10) as agent:
        for key in old:
            put_all(agent, [key])
        for key in names("new", 32):
            agent.exists(old)
            put_all(agent, [key])
        assert count_hits(agent, names("new", 32)) == 32
    wait_until(lambda: pool.status()["failures"]["disk"])
    assert pool.status()["disk_blocks"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--disk", "/dev/null/disk", "--disk-size", "1MB"], "cannot use --disk"),
        (["--disk", "disk"], "go together"),
        (["--disk-size", "1MB"], "go together"),
        (["--segment-dir", "/dev/null/segments"], "cannot use --segment-dir"),
    ],
)
def test_a_mistaken_flag_is_refused(tmp_path, flags, words):
    usual = ("--master", "127.0.0.1:1", "--segment-size", "1MB", "--socket-dir", tmp_path)
    ran = run_kvpool("node", *usual, *flags)
    assert (ran.returncode, words in ran.stderr, "Traceback" in ran.stderr) == (2, True, False)
