"""How the master steers calls by clients' troubles, and which state it shows for each segment."""

import pytest
from support.core import BLOCK_BYTES, Master, chain, tickets_of
from support.waiting import wait_until

from kvpool_client import Agent
from kvpool_client._agent import upkeep
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.messages import renewal_of
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.checks import NotFound
from kvpool_server.master.cluster.members import REJOIN_S

SICK = 1  # The id of the first segment, whose slot is 0.


@pytest.fixture
def master():
    """Four nodes, of which the first is the emptiest."""
    master = Master()
    for number, blocks in enumerate((1000, 100, 100, 100)):
        master.add_node(blocks * BLOCK_BYTES, name=f"host-{number}:node", host=f"host-{number}")
    return master


def slot_of_a_put(master, name, **options):
    request, reply = master.reserve(chain(name, 1), **options)
    master.commit(request, reply)
    return tickets_of(reply)["node"][0]


def vote(master, seconds, **reports):
    """For this long, each named host says that the first segment is healthy or has a trouble."""
    for _ in range(2 * seconds):
        for host, word in reports.items():
            report = pb.ReportRequest(client_id=sum(host.encode()))
            ids = report.healthy_segments if word == "healthy" else getattr(report.troubles, word)
            ids.append(SICK)
            master.core.doubts.on_report(report, host)
        master.tick(0.5)


def states(master, kind="nodes"):
    return [row["state"] for row in master.status()[kind]]


def remove(master, slot):
    master.core.segments.remove(master.core.segments.by_slot[slot], "its connection ended")


@pytest.mark.parametrize("trouble", ["slow", "unreachable"])
def test_a_clients_trouble_steers_that_client_alone(master, trouble):
    troubles = pb.SegmentTroubles(**{trouble: [SICK]})
    assert slot_of_a_put(master, "earlier") == 0
    assert slot_of_a_put(master, "a", troubles=troubles) != 0
    assert slot_of_a_put(master, "b") == 0
    reply = master.locate(chain("earlier", 1), troubles=troubles)
    assert [*reply.outcomes] == [pb.PRESENT if trouble == "slow" else pb.ABSENT]
    assert master.put(chain("earlier", 1), troubles=troubles) == [pb.PRESENT]


@pytest.mark.parametrize("trouble", ["slow", "unreachable"])
def test_a_put_moves_its_blocks_off_a_node_that_the_pool_too_finds_sick(master, trouble):
    keys, troubles = chain("a", 3), pb.SegmentTroubles(**{trouble: [SICK]})
    master.put(keys)
    vote(master, 2, a=trouble)
    assert master.put(keys) == [pb.PRESENT] * 3  # Another client has no trouble with it.
    assert master.put(keys, troubles=pb.SegmentTroubles(slow=[1, 2, 3, 4])) == [pb.PRESENT] * 3
    assert master.put(keys, troubles=troubles) == [pb.STORED] * 3
    assert master.put(keys, troubles=troubles) == [pb.PRESENT] * 3
    assert (master.status()["nodes"][0]["blocks"], master.match(keys)) == (0, 3)
    master.core.table.audit()


def test_a_client_with_trouble_everywhere_still_gets_tickets(master):
    assert slot_of_a_put(master, "a", troubles=pb.SegmentTroubles(slow=[1, 2, 3, 4])) == 0


@pytest.mark.parametrize("trouble", ["slow", "unreachable"])
def test_a_read_takes_a_blocks_other_place(master, trouble):
    disk = master.add_node(100 * BLOCK_BYTES, is_disk=True, name="host-1:node")
    master.put(chain("a", 1))
    master.copy_all()
    reply = master.locate(chain("a", 1), troubles=pb.SegmentTroubles(**{trouble: [SICK]}))
    assert tickets_of(reply)["node"][0] == disk.slot


def test_one_host_shows_a_trouble_but_steers_no_other(master):
    vote(master, 3, a="unreachable")
    assert (states(master)[0], slot_of_a_put(master, "a")) == ("unreachable", 0)
    vote(master, 1, a="unreachable", b="healthy")
    assert (states(master)[0], master.status()["nodes"][0]["troubled_clients"]) == ("up", 1)


@pytest.mark.parametrize(
    "clients",
    [[("host", [])] * 8, [("pod a", [2]), ("pod b", [2])], [("host", [2]), ("host", [])]],
    ids=["ranks", "pods", "one cannot open the sockets"],
)
def test_the_clients_of_one_host_are_one_vote(master, clients):
    for _ in range(6):
        for number, (address, local_ids) in enumerate(clients):
            report = pb.ReportRequest(client_id=number, local_segments=local_ids)
            report.troubles.unreachable.append(SICK)
            master.core.doubts.on_report(report, address)
        master.tick(0.5)
    assert slot_of_a_put(master, "a") == 0


def test_a_client_that_reaches_few_nodes_is_not_believed(master):
    for _ in range(6):
        for host in "ab":
            report = pb.ReportRequest(client_id=ord(host), troubles={"unreachable": [1, 2, 3]})
            master.core.doubts.on_report(report, host)
        master.tick(0.5)
    assert states(master) == ["up"] * 4


def test_two_hosts_cannot_condemn_a_node_that_as_many_find_healthy(master):
    vote(master, 3, a="slow", b="slow", c="healthy", d="healthy")
    assert (states(master)[0], slot_of_a_put(master, "a")) == ("up", 0)


@pytest.mark.parametrize("trouble", ["slow", "unreachable"])
def test_most_hosts_steer_every_client_until_their_probes_succeed(master, trouble):
    master.put(chain("earlier", 1))
    vote(master, 2, a=trouble, b=trouble, c="healthy")
    assert states(master)[0] == trouble and slot_of_a_put(master, "a") != 0
    assert master.match(chain("earlier", 1)) == (trouble == "slow")
    vote(master, 1, a="healthy", b="healthy")
    assert (states(master)[0], slot_of_a_put(master, "b")) == ("up", 0)
    assert master.match(chain("earlier", 1)) == 1


def test_replies_mark_a_node_for_as_long_as_clients_complain_of_it(master):
    def is_marked():
        return master.locate(keys).nodes[0].is_in_doubt

    master.put(keys := chain("a", 1))
    assert not is_marked()
    vote(master, 1, a="slow")
    assert is_marked()
    vote(master, 1, a="healthy")
    assert not is_marked()


@pytest.mark.slow
def test_an_agent_that_rarely_reports_still_defends_a_healthy_node(cluster, monkeypatch):
    monkeypatch.setattr(upkeep, "_SEGMENTS_PER_INTERVAL", 1e-6)
    monkeypatch.setattr(upkeep, "_MAX_INTERVALS_PER_REPORT", 10**6)
    pool = cluster.serve()
    with Agent(pool.address, timeout_s=10, shared_memory=False) as agent:
        complainer = MasterClient(Settings(pool.address, timeout_s=10))
        troubles = pb.SegmentTroubles(slow=[complainer.list_nodes()[0].segment_id])
        complainer.local_nodes = []
        complainer.report(pb.ReportRequest(troubles=troubles))
        complainer.close()
        wait_until(lambda: pool.status()["nodes"][0]["state"] == "slow")
        agent.put([b"key"], [b"value"])
        wait_until(lambda: pool.status()["nodes"][0]["state"] == "up")


def test_a_trouble_is_shown_after_its_clients_are_gone_and_others_may_try(master):
    vote(master, 2, a="unreachable", b="unreachable")
    master.tick(120)
    assert (states(master)[0], slot_of_a_put(master, "a")) == ("unreachable", 0)
    assert master.core.forget(pb.ForgetRequest(node="host-0")).forgotten_segments == 1
    assert states(master)[0] == "up"


def test_the_word_of_one_host_lapses_and_that_of_two_does_not(master):
    vote(master, 2, a="unreachable")
    master.tick(610)
    assert states(master)[0] == "up"
    vote(master, 2, a="unreachable", b="unreachable")
    master.tick(610)
    assert states(master)[0] == "unreachable"


@pytest.mark.parametrize("name", ["gpu-7:main", "gpu-7", "10.0.0.7:1", "10.0.0.7"])
def test_a_node_is_found_by_its_name_or_its_address(master, name):
    master.add_node(BLOCK_BYTES, name="gpu-7:main", host="10.0.0.7")
    master.core.drains.apply(pb.DrainRequest(node=name))
    assert states(master) == ["up"] * 4 + ["draining"]


def test_two_hosts_with_one_name_get_a_warning(master, caplog):
    master.add_node(BLOCK_BYTES, name="host-0:node", host="elsewhere")
    assert "give each its own --node-name" in caplog.text


def test_a_node_that_died_with_its_master_is_lost_to_the_next(master):
    master.core.segments.remove(master.core.segments.by_slot[3])  # This one has stopped cleanly.
    master.tick(0.25)
    sessions, new = master.core.sessions, Master(seed=2)
    for session in sessions.active()[1:]:
        members = sessions.take_orders(session).members
        new.core.sessions.open(pb.LendRequest(node=session.segment.description, members=members))
    new.tick(REJOIN_S - 1)
    assert states(new) == ["up"] * 2
    new.tick(1)
    assert [lost.name for lost in new.core.segments.lost] == ["host-0:node"]


def test_an_early_loss_does_not_displace_the_last_masters_list(master):
    remove(master, 0)
    new = Master(seed=2)
    remove(new, new.add_node(BLOCK_BYTES, name="early", segment_id=99).slot)
    new.core.segments.lost.merge(master.core.segments.lost.message(), [])
    assert {lost.name for lost in new.core.segments.lost} == {"early", "host-0:node"}


def test_a_segment_that_stays_silent_is_lost(master):
    for _ in range(4 * 31):
        master.core.tick()
    assert states(master) == ["lost"] * 4
    assert master.status()["capacity_bytes"] == 0


def test_a_lost_disk_stays_lost_when_its_node_returns_without_it(master):
    def add_disk(folder):
        return master.add_node(BLOCK_BYTES, is_disk=True, name="host-0:node", disk_folder=folder)

    for disk in (add_disk("/a"), add_disk("/b")):
        remove(master, disk.slot)
    for _ in range(2):
        remove(master, add_disk("/a").slot)
    add_disk("/a")
    assert [(row["folder"], row["state"]) for row in master.status()["disks"]] == [
        ("/a", "up"),
        ("/b", "lost"),
    ]


def test_a_node_that_is_back_before_its_old_stream_ends_is_not_lost(master):
    master.add_node(BLOCK_BYTES, name="host-0:node")
    remove(master, 0)
    assert states(master) == ["up"] * 4


def test_a_drained_node_is_not_lost_and_an_unknown_one_cannot_be_forgotten(master):
    master.core.drains.apply(pb.DrainRequest(node="host-0"))
    remove(master, 0)
    assert states(master) == ["up"] * 3
    with pytest.raises(NotFound):
        master.core.forget(pb.ForgetRequest(node="host-0"))


def test_a_new_master_inherits_the_newest_list_of_lost_segments_less_those_that_are_back(master):
    for slot in (0, 1):
        remove(master, slot)
    older = master.core.segments.lost.message()
    master.core.forget(pb.ForgetRequest(node="host-0"))
    remove(master, 2)
    new = Master(seed=2)
    new.add_node(BLOCK_BYTES, name="host-1:node")
    for message in (master.core.segments.lost.message(), older):
        new.core.segments.lost.merge(message, [s.description for s in new.core.segments])
    assert [lost.name for lost in new.core.segments.lost] == ["host-2:node"]


def drain_cause(master, finish_copies=True):
    table = master.core.table
    for _ in range(5):
        reply = master.core.drains.apply(pb.DrainRequest(node="host-0"))
        if reply.settled:
            assert reply.blocks_left
            return reply.cause
        while table.has_work:
            table.sweep()
            for number, _, target, *_ in table.plan_copies():
                table.finish_copy(number, target, finish_copies)
    raise AssertionError("the drain did not settle")


def test_a_drain_that_cannot_finish_names_the_cause(master):
    master.put(chain("large", 1), 200 * BLOCK_BYTES)
    assert "find no room" in drain_cause(master)
    master.core.drains.apply(pb.DrainRequest(node="host-0", undo=True))
    master.put(chain("small", 1))
    assert "copies from node 'host-0:node' fail" in drain_cause(master, finish_copies=False)
    for number in (1, 2, 3):
        master.core.drains.apply(pb.DrainRequest(node=f"host-{number}"))
    assert "no other node takes blocks" in drain_cause(master)
    vote(master, 2, a="unreachable")
    assert "is unreachable" in drain_cause(master)
    for _ in range(8):
        master.core.tick()
    assert "is silent" in drain_cause(master)


def test_a_renewed_reservation_outlasts_its_first_lease(master):
    renewed, forgotten = (master.reserve(chain(name, 2), lease_s=2) for name in "ab")
    for _ in range(5):
        master.wait(1)
        master.send(renewals=[renewal_of(*renewed)])
    assert master.commit(*renewed) == [pb.STORED] * 2
    master.send(renewals=[renewal_of(*forgotten)])
    assert master.commit(*forgotten) == [pb.EXPIRED] * 2


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_blocks_that_are_still_being_read_are_evicted_last(eviction):
    master, keys = Master(16 * BLOCK_BYTES, eviction=eviction), chain("read", 4)
    master.put(keys)
    renewal = renewal_of(*master.ask(keys, locate=pb.Empty()))
    for number in range(30):
        master.wait(1)
        master.send(renewals=[renewal])
        master.put(chain(number, 2))
    assert master.match(keys) == 4
    assert master.status()["lookups"] == 2 * 4
