"""Puts that a NIC reads straight from the KV cache, and the cache's registration with that NIC.

A NIC ignores streams and cannot be cancelled. So neither its read nor the checksum pass starts
before the engine's event, and a put whose blocks were released before both ended is never
committed. test_nic.py runs these cases.
"""

import contextlib
import functools
import time
from unittest import mock

import pytest
from support.pool import Cluster, wait_until
from support.scripted_nic import ScriptedNic
from support.vllm.features import HAS_SLEEP_HOOKS
from support.vllm.sim import Traffic, prompt
from support.vllm.sim_worker import Worker

from kvpool_client._transfer.handle import Result, TransferHandle

pytestmark = pytest.mark.usefixtures("shipped_limits")

TOKENS, WARM_UP, AHEAD = prompt(0, 65), prompt(1, 17), prompt(2, 17)
BLOCKS, HOG = 27, prompt(3, 390)  # That prompt needs all but one block.
TIMEOUT_S = 20
DTYPE = "float32"  # Then a head's page has 4 KiB, which is the least that is sent in place.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def pool(cluster):
    return cluster.master()


@pytest.fixture(scope="module")
def node(cluster, pool):
    return cluster.node(pool, "64MB", "--protocol", "engine-tcp")


@pytest.fixture
def engine(engine):
    return functools.partial(engine, dtype=DTYPE)


@pytest.fixture
def remote_engine(engine, node):
    """Makes engines that reach the node by the Transfer Engine, and have put a block in place."""

    def remote_engine(**options):
        extra = {"shared_memory": False, "timeout_s": TIMEOUT_S}
        sim = engine(extra=extra, blocks=BLOCKS, **options)
        assert_puts_in_place(sim, WARM_UP)
        return sim

    return remote_engine


@pytest.fixture
def nics():
    """The Transfer Engines that are started from now on, all of them scripted."""
    started = []

    def start(*arguments):
        started.append(ScriptedNic(*arguments))
        return started[-1]

    with mock.patch("kvpool_client._transfer.transports.nics.TransferEngine", start):
        yield started
    for nic in started:
        nic.may_write.set()


def assert_puts_in_place(sim, tokens):
    traffic = Traffic(sim)
    assert len(sim.run(tokens)["dumped_blocks"]) == len(tokens) // 16
    assert traffic["moved_bytes"] and not traffic["staged_bytes"]


def start_put(sim, tokens, max_tokens=1):
    """Returns a new request and the job that saves its prompt, once the rank has started that."""
    request, running = sim.add(tokens, max_tokens), sim.worker_sides[0]._jobs.running

    def jobs():
        return [each.job for each in running.values() if each.job.request_id == request.request_id]

    sim.step_until(jobs, paced=True)
    return request, jobs()[0]


def release_by_preemption(sim, request):
    """The blocks stay with the save until another request needs them."""
    sim.preempt(request)
    sim.core.abort_requests([request.request_id])


def abort(sim, request):
    """vLLM resets its cache only once no step that is under way uses a block."""
    sim.core.abort_requests([request.request_id])
    sim.step_until(lambda: not sim.scheduler.deferred_frees)


def release_by_reset(sim, request):
    abort(sim, request)
    assert sim.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)


def release_by_sleep(sim, request):
    abort(sim, request)
    sim.core.sleep(level=1)
    sim.core.wake_up()


def release_by_a_servers_sleep(sim, request):
    """A server's engine first pauses, and steps until its connector has no more work."""
    sim.core.pause_scheduler(mode="abort", clear_cache=False)
    sim.drain()
    release_by_sleep(sim, request)


def overwrite(sim, job):
    """Has another request compute its own KV in the job's blocks."""
    cache, block_ids = next(iter(sim.workers[0].caches.values())), job.transfers[0].block_ids
    before, hog = cache[block_ids].view(-1).numpy().tobytes(), sim.add(HOG).request_id
    sim.step_until(lambda: sim.outputs[hog])
    sim.check(hog, 1)
    assert cache[block_ids].view(-1).numpy().tobytes() != before


@contextlib.contextmanager
def frozen(node):
    node.freeze()
    try:
        yield
    finally:
        node.thaw()


def damaged_blocks_read(sim):
    """Counts, from now on, the blocks that an engine finds in the pool with a wrong checksum."""
    damaged, on_job_result = [], sim.side._loads.on_job_result

    def count(result):
        damaged.extend(row for rows in result.results for row in rows if row == Result.CORRUPT)
        on_job_result(result)

    sim.side._loads.on_job_result = count
    return damaged


@pytest.mark.parametrize(
    ("release", "async_scheduling"),
    [
        (release_by_preemption, False),
        (release_by_preemption, True),
        (release_by_reset, True),
        (release_by_sleep, False),
        (release_by_a_servers_sleep, True),
    ],
)
def test_a_put_to_a_frozen_node_neither_stalls_the_engine_nor_outlives_its_blocks(
    engine, remote_engine, node, release, async_scheduling
):
    sim, reader = remote_engine(async_scheduling=async_scheduling), engine("kv_consumer")
    with frozen(node):
        request, job = start_put(sim, TOKENS, 14)
        started = time.monotonic()
        release(sim, request)
        overwrite(sim, job)
        assert time.monotonic() - started < TIMEOUT_S / 4
    sim.drain()

    assert sim.connector.succeed_dumped_blocks[request.request_id] == []
    damaged = damaged_blocks_read(reader)
    assert (reader.hit(TOKENS), damaged) == (0, [])
    assert_puts_in_place(sim, TOKENS)
    assert engine().hit(TOKENS) == 64


def hold_a_put_before_its_checksum_pass(sim, nic):
    """It waits behind another put, which the NIC holds."""
    nic.may_write.clear()
    writes = nic.started_writes
    start_put(sim, AHEAD)
    wait_until(lambda: nic.started_writes > writes)
    return start_put(sim, TOKENS, 14)


@pytest.mark.parametrize("path", ["host", "native"])
def test_checksums_do_not_notice_blocks_that_were_overwritten_before_their_put(
    engine, gpu, nics, remote_engine, path
):
    """The control for the next test: with nothing released, the new bytes pass every checksum."""
    sim = remote_engine(path=path)
    request, job = hold_a_put_before_its_checksum_pass(sim, nics[0])
    sim.core.abort_requests([request.request_id])
    for cache in sim.workers[0].caches.values():
        cache[job.transfers[0].block_ids] = 1
    nics[0].may_write.set()
    sim.drain()

    reader = engine()
    with pytest.raises(AssertionError, match=r"model\.layers"):
        reader.run(TOKENS)
    assert reader.reports["r0"]["loaded_tokens"] == 64


@pytest.mark.parametrize("release", [release_by_preemption, release_by_reset])
@pytest.mark.parametrize(("path", "async_scheduling"), [("host", False), ("native", True)])
def test_a_put_that_succeeds_with_the_next_owners_bytes_is_never_committed(
    engine, gpu, nics, remote_engine, release, async_scheduling, path
):
    sim = remote_engine(path=path, async_scheduling=async_scheduling)
    request, job = hold_a_put_before_its_checksum_pass(sim, nics[0])
    with (
        mock.patch.object(TransferHandle, "cancel"),  # It comes too late.
        mock.patch.object(
            sim.side._saves, "on_job_result", wraps=sim.side._saves.on_job_result
        ) as on_job_result,
    ):
        release(sim, request)
        overwrite(sim, job)
        nics[0].may_write.set()
        sim.drain()
    results = {call.args[0].job_id: call.args[0].results for call in on_job_result.call_args_list}
    assert results[job.id] == [bytes([Result.MOVED] * 4)]

    assert sim.connector.succeed_dumped_blocks[request.request_id] == []
    assert not [row for row in sim.workers[0].dumped if request.request_id in row]
    reader = engine()
    damaged = damaged_blocks_read(reader)
    assert (reader.hit(TOKENS), damaged) == (0, [])


def test_a_write_that_the_nic_makes_after_sleep_and_wake_up_is_never_committed(
    engine, gpu, nics, remote_engine
):
    sim = remote_engine(path="native")
    (nic,), writes = nics, nics[0].started_writes
    nic.may_write.clear()
    request, job = start_put(sim, TOKENS)
    wait_until(lambda: nic.started_writes > writes)
    release_by_sleep(sim, request)
    for cache in sim.workers[0].caches.values():
        cache[job.transfers[0].block_ids] = 1
    nic.may_write.set()
    sim.drain()

    assert sim.connector.succeed_dumped_blocks[request.request_id] == []
    reader = engine()
    damaged = damaged_blocks_read(reader)
    assert (reader.hit(TOKENS), damaged) == (0, [])


def test_neither_the_checksum_pass_nor_the_nic_starts_before_the_engines_event(
    engine, gpu, nics, remote_engine
):
    sim = remote_engine(path="native")
    before = (gpu.count("cuLaunchKernel"), nics[0].started_writes)
    caches = sim.workers[0].caches.values()
    with gpu.holding("engine"):
        start_put(sim, TOKENS)
        computed = [cache.clone() for cache in caches]
        for cache in caches:  # As if the forward pass had yet to run.
            cache.zero_()
        polls = gpu.count("cuEventQuery")
        wait_until(lambda: gpu.count("cuEventQuery") > polls + 50)
        assert (gpu.count("cuLaunchKernel"), nics[0].started_writes) == before
        for cache, kv in zip(caches, computed, strict=True):
            cache.copy_(kv)
    sim.drain()
    assert engine().hit(TOKENS) == 64


def sleep(sim):
    sim.core.sleep(level=1)


def discard_the_cache(sim):
    sim.core.pause_scheduler()
    sim.core.release_kv_cache_memory()


def watch_registrations(sim, nic):
    """Each later change to what is registered, with whether the cache had its memory then."""
    changes = set()
    nic.on_change = lambda change: changes.add((change, sim.workers[0].has_cache_memory))
    return changes


@pytest.mark.parametrize(
    ("release", "wake_ups"),
    [
        (sleep, [None]),
        (sleep, [["weights"], ["kv_cache"]]),
        (discard_the_cache, [["kv_cache"]]),
    ],
    ids=["sleep", "sleep, woken by tags", "discard"],
)
def test_the_cache_is_registered_only_while_it_has_its_memory(
    gpu, nics, remote_engine, release, wake_ups
):
    sim = remote_engine(path="native")
    (nic,), registered = nics, dict(nics[0].registered)
    assert sum(registered.values()) == sum(c.nbytes for c in sim.workers[0].caches.values())
    changes = watch_registrations(sim, nic)
    release(sim)
    for tags in wake_ups:
        assert nic.registered == {}
        sim.core.wake_up(tags)
    assert nic.registered == registered
    assert changes == {("unregister", True), ("register", True)}
    assert_puts_in_place(sim, TOKENS)


@pytest.mark.skipif(not HAS_SLEEP_HOOKS, reason="this vLLM has no such hooks")
def test_vllms_own_hooks_are_enough_to_unregister_and_restore_the_cache(nics, remote_engine):
    """vLLM calls only these when it lends the cache's memory to a weight update."""
    sim = remote_engine(nested=True)
    (nic,), registered = nics, dict(nics[0].registered)
    changes = watch_registrations(sim, nic)
    sim.forget()
    Worker.sleep(sim.workers[0], level=1)  # Past the connector's wrapper.
    assert nic.registered == {}
    Worker.wake_up(sim.workers[0])
    assert nic.registered == registered
    assert changes == {("unregister", True), ("register", True)}
    assert_puts_in_place(sim, TOKENS)


@pytest.mark.parametrize("layout", ["BLHNC", "LHBNC"])
def test_other_head_major_layouts_are_put_in_place_too(engine, remote_engine, layout):
    assert_puts_in_place(remote_engine(layout=layout), TOKENS)
    assert engine(layout=layout).hit(TOKENS) == 64


@pytest.mark.parametrize(
    ("extra", "route"), [({}, "shm"), ({"shared_memory": False, "protocol": "tcp"}, "tcp")]
)
def test_nothing_is_registered_for_shared_memory_or_tcp(engine, node, nics, extra, route):
    sim = engine(extra=extra)
    sim.run(TOKENS)
    sim.core.sleep(level=1)
    sim.core.wake_up()
    assert sim.hit(TOKENS) == 64
    side = sim.worker_sides[0]
    wait_until(lambda: not side._upkeep._wants_nic)  # It has looked for a node that needs one.
    assert (side._transfers.transports.paths(), nics) == ({node.name: route}, [])
