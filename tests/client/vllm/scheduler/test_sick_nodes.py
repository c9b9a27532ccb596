"""An engine whose node is frozen, unreachable or slow, with the shipped timeouts."""

import itertools
import time
from unittest import mock

import pytest
from support.node_link import NodeLink
from support.pool import wait_until
from support.vllm.sim import Gate, prompt

from kvpool_client._common.config.settings import Settings

TOKENS = prompt(0, 8 * 16 + 1)
SHIPPED = {"timeout_s": Settings().timeout_s, "shared_memory": False}


@pytest.fixture
def link():
    link = NodeLink()
    yield link
    link.close()


def catch_a_load(sim):
    """Stores TOKENS, and returns a request whose load has its tickets, and the gate before it."""
    gate = Gate(sim, puts=False)
    return wait_until(lambda: gate.catch(TOKENS, 3)), gate


@pytest.mark.parametrize("path", ["host", "native", "portable"])
@pytest.mark.parametrize("protocol", ["tcp", "engine-tcp"])
def test_a_stalled_load_is_recomputed_and_a_thawed_node_cannot_write_to_its_blocks(
    engine, cluster, gpu, path, protocol
):
    if protocol == "engine-tcp":
        pytest.importorskip("mooncake.engine")
    master = cluster.master()
    node = cluster.node(master, "64MB", "--protocol", protocol)
    # The timeout is too long to be what ends the load.
    sim = engine(extra=SHIPPED | {"master": master.address, "timeout_s": 600}, blocks=30, path=path)
    sim.worker_sides[0]._jobs._load_stall_s = 0.5
    wait_until(lambda: (sim.forget(), sim.hit(TOKENS))[1] == 128)
    sim.forget()

    node.freeze()
    request_id = sim.add(TOKENS, 3).request_id
    sim.step_until(lambda: request_id in sim.endings)
    sim.check(request_id, 3)
    assert sim.stats["failed_loads"] == 1

    sim.add(prompt(1, 380), 19, request_id="next")  # It takes all but four blocks.
    sim.step_until(lambda: sim.outputs["next"])
    node.thaw()
    wait_until(lambda: master.status()["nodes"][0]["up"])
    time.sleep(0.3)  # For the node to answer what it was asked before.
    sim.drain()
    sim.check("next", 19)


def test_the_shipped_timeout_gives_a_load_half_a_second(engine):
    assert engine(extra=SHIPPED).worker_sides[0]._jobs._load_stall_s == 0.5


def test_a_ranks_trouble_steers_the_schedulers_saves_until_the_node_is_back(engine, cluster, link):
    master = cluster.master()
    cluster.node(master, "16MB")
    sick = cluster.node(master, "64MB", *link.flags)  # It is the emptiest.
    sim, seeds = engine(extra=SHIPPED | {"master": master.address}, tp=2), itertools.count(1)

    def saves():
        return not sim.run(prompt(next(seeds), 50))["failed_blocks"]

    def blocks_on_the_sick_node():
        return next(row["blocks"] for row in master.status()["nodes"] if row["name"] == sick.name)

    link.is_passing.clear()
    assert not saves()
    assert all(saves() for _ in range(10))
    assert blocks_on_the_sick_node() == 0
    link.is_passing.set()
    wait_until(lambda: saves() and blocks_on_the_sick_node())


@pytest.mark.parametrize(("prefill_s", "is_overdue"), [(100, False), (1, True), (None, True)])
def test_a_long_load_is_renewed_unless_a_prefill_would_have_ended_long_ago(
    engine, prefill_s, is_overdue
):
    sim = engine(extra=SHIPPED)
    request_id, gate = catch_a_load(sim)
    context, now = sim.side._context, sim.side._context.clock
    sim.side._cost_model.prefills._samples.clear()
    for _ in range(3 if prefill_s else 0):
        sim.side._cost_model.prefills.add(now(), 128, prefill_s)
    context.clock = lambda: now() + 5
    with (
        mock.patch.object(context.master, "renew") as renew,
        mock.patch.object(gate.held[0], "cancel") as cancel,
    ):
        sim.step_until(lambda: renew.called or cancel.called)
    assert (renew.called, cancel.called) == (not is_overdue, is_overdue)
    gate.open()
    sim.drain()
    sim.check(request_id, 3)
