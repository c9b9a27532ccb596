"""Checks what real daemons and an agent did over soft-RoCE in a qemu guest. See scenes.py."""

import json
import re
import sys

import pytest

from system.rdma import scenes
from system.rdma.guest import Unavailable, run_in_guest
from system.rdma.scenes import BLOCKS, LAYERS, PIECE_BYTES, TIMEOUT_S

pytest.importorskip("mooncake.engine", exc_type=ImportError)
pytestmark = [pytest.mark.slow, pytest.mark.alone]

BLOCK_BYTES = LAYERS * PIECE_BYTES
PACKET_BYTES = 4096  # The most that RoCE puts in one packet.


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Boots the guest once, and returns each scenario's observations by its name."""
    pytest.importorskip("torch")
    from support.cuda_stand_in import gpu

    try:
        drivers = [gpu.build("-O2", "-DSTAND_IN_DEVICE_BIT=0"), gpu.driver().path]
        command = [sys.executable, scenes.__file__, *drivers]
        console = run_in_guest(command, tmp_path_factory.mktemp("guest"), timeout_s=400)
    except Unavailable as error:
        pytest.skip(str(error))
    print(console)
    seen = dict(json.loads(line) for line in re.findall(r"^SEEN (.*)", console, re.MULTILINE))
    assert "paths" in seen, "the guest did not reach its last scene"
    return seen


def assert_rdma_carried(scene, blocks):
    """Asserts that the device sent these blocks and little more, and TCP less than one."""
    assert 1 <= scene["packets"] * PACKET_BYTES / (blocks * BLOCK_BYTES) < 2
    assert scene["ip_bytes"] < BLOCK_BYTES / 2


def assert_hit(scene):
    assert scene["results"] == [True] * BLOCKS
    assert scene["held"] == ["exact"] * BLOCKS


@pytest.mark.parametrize("memory", ["", "unregistered "], ids=["registered", "unregistered"])
def test_rdma_carries_a_put_and_a_get(seen, memory):
    put, get = seen[f"{memory}put"], seen[f"{memory}get"]
    assert put["results"] == ["STORED"] * BLOCKS
    assert_hit(get)
    assert_rdma_carried(put, BLOCKS)
    assert_rdma_carried(get, BLOCKS)
    assert seen["paths"] == ["rdma"]


@pytest.mark.parametrize(("gpu", "staged_blocks"), [("GPUDirect", 0), ("no GPUDirect", BLOCKS)])
def test_rdma_reads_a_gpus_cache_itself_if_that_can_be_registered(seen, gpu, staged_blocks):
    put, get = seen[f"{gpu} put"], seen[f"{gpu} get"]
    assert put["results"] == ["STORED"] * BLOCKS
    assert_hit(get)
    assert_rdma_carried(put, BLOCKS)
    assert_rdma_carried(get, BLOCKS)
    assert seen[f"{gpu} staged bytes"] == staged_blocks * BLOCK_BYTES


def test_a_repeated_put_sends_no_packet(seen):
    assert seen["repeated put"]["results"] == ["PRESENT"] * BLOCKS
    assert seen["repeated put"]["packets"] == 0
    assert seen["repeated put"]["ip_bytes"] < BLOCK_BYTES / 2


def test_a_longer_put_sends_only_the_missing_blocks(seen):
    missing = BLOCKS // 4
    assert seen["longer put"]["results"] == ["PRESENT"] * (BLOCKS - missing) + ["STORED"] * missing
    assert_rdma_carried(seen["longer put"], missing)
    assert_hit(seen["longer get"])


def test_a_get_from_a_dead_owner_leaves_zeros_in_time(seen):
    assert seen["put on owner of d"]["results"] == ["STORED"] * (BLOCKS // 2)
    assert seen["dead get"]["results"] == [False] * BLOCKS
    assert seen["dead get"]["held"] == ["zeros"] * BLOCKS
    assert seen["dead get"]["seconds"] < 2 * TIMEOUT_S


def test_a_put_to_a_dead_owner_fails_in_time_and_can_be_repeated(seen):
    assert seen["put on owner of e"]["results"] == ["STORED"] * (BLOCKS // 2)
    assert set(seen["dead put"]["results"][BLOCKS // 2 :]) <= {"EXPIRED", "TRANSFER_FAILED"}
    assert seen["dead put"]["seconds"] < 2 * TIMEOUT_S
    assert seen["put again"]["results"] == ["STORED"] * BLOCKS
    assert_hit(seen["get again"])


def test_transfers_to_dead_owners_do_not_use_up_the_staging_buffer(seen):
    assert_hit(seen["get after dead put"])
    assert_hit(seen["get after dead get"])


def test_no_thread_spins_on_a_dead_owner(seen):
    assert seen["share of a core after the deaths"] < 0.1


def test_a_mistyped_device_fails_and_does_not_fall_back_to_tcp(seen):
    scene = seen["mistyped device"]
    assert scene["results"] == ["TRANSFER_FAILED"] * BLOCKS
    assert scene["packets"] == 0
    assert scene["ip_bytes"] < BLOCK_BYTES / 2
