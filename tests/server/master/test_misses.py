"""The reasons for misses, the figures by model, and pauses, in a core on a moved clock."""

import itertools
import random
from collections import Counter

import pytest
from support.core import BLOCK_BYTES, Master, chain

from kvpool_client._common.protocol.constants import MAX_PAUSED
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.explain import _REASON_TEXTS
from kvpool_server.master.observe.misses import REASONS
from kvpool_server.master.observe.models import MAX_MODELS
from kvpool_server.node.session.state import LentSegment, SessionState
from kvpool_server.node.storage.ledger import Ledger
from kvpool_server.validation import BadRequest

A, B = chain("a", 4), chain("b", 4)


def namespace_id(number):
    return bytes([number]) * 16


def describe(master, number, model="", **fields):
    namespace = pb.Namespace(
        id=namespace_id(number), fields=fields or {"name": "demo"}, model=model
    )
    master.core.hello(pb.HelloRequest(protocol_version=1, namespaces=[namespace]))


def explain(master, keys, namespace=0):
    request = pb.ExplainRequest(namespace_id=namespace_id(namespace), keys=b"".join(keys))
    return master.core.misses.explain(request, [])["keys"]


def reasons(master, keys, namespace=0):
    return [finding["reason"] for finding in explain(master, keys, namespace)]


def counted(master):
    """The counts of misses that are not zero, by reason."""
    return {reason: count for reason, count in master.status()["misses"].items() if count}


def pause(master, *numbers, **request):
    """Pause or resume the namespaces with these numbers, or with none the whole pool."""
    return master.core.pauses.apply(
        pb.PauseRequest(namespace_ids=map(namespace_id, numbers), **request), 0
    )


def purge(master, keys=()):
    master.core.purge(pb.PurgeRequest(namespace_id=namespace_id(0), keys=b"".join(keys)), 1)


def admit(master, keys=(), namespace=0, **fields):
    master.ask(keys, namespace, admit=pb.Admit(**{"prompt_tokens": 100, **fields}))


def test_an_evicted_key_says_how_long_ago():
    master = Master(4 * BLOCK_BYTES)
    master.put(A)
    master.wait(100)
    master.put(B[:1])
    master.wait(42)
    assert reasons(master, [A[2], A[3], B[1]]) == ["present", "evicted", "never_stored"]
    assert explain(master, A[3:])[0]["age_s"] == 42


@pytest.mark.parametrize("end", ["timeout", "stream", "failure"])
def test_a_write_is_unfinished_and_then_abandoned(end):
    master = Master(4 * BLOCK_BYTES)
    reserved = master.reserve(A[:1])
    assert reasons(master, A[:1]) == ["write_unfinished"]
    if end == "timeout":
        master.wait(6)
    elif end == "stream":
        master.core.table.abandon_writer(1)
    else:
        master.commit(*reserved, written=False)
    assert reasons(master, A[:1]) == ["write_abandoned"]


def test_a_block_misses_as_node_down_while_its_segment_is_silent_and_after_it_leaves():
    master = Master(4 * BLOCK_BYTES)
    master.put(A[:1])
    master.reserve(B[:1], lease_s=600)
    for _ in range(8):
        master.core.tick()
    assert explain(master, [A[0], B[0]]) == [{"reason": "node_down", "blocks": 1, "node": ""}] * 2
    master.core.segments.remove(master.segments[0])
    master.wait(7)
    assert explain(master, [A[0], B[0]]) == [{"reason": "node_down", "blocks": 1, "age_s": 7}] * 2


def test_a_purged_namespace_still_gives_the_reason_purged_after_new_puts():
    master = Master(8 * BLOCK_BYTES)
    master.put(A)
    purge(master)
    master.put(A[:1])
    assert reasons(master, [A[0], A[1], B[0]]) == ["present", "purged", "never_stored"]
    assert reasons(master, A[1:2], namespace=1) == ["never_stored"]


def test_the_closest_namespace_that_has_the_key_is_named_with_its_fields():
    master = Master(16 * BLOCK_BYTES)
    ours = {"weights": "w", "dtype": "half", "vllm": "1", "cache_group": "0 full"}
    describe(master, 0, **ours)
    changes = [{"cache_group": "1 window"}, {"dtype": "fp8", "vllm": "2"}, {"dtype": "fp8"}]
    for number, change in enumerate(changes, 1):
        describe(master, number, **ours | change)
        master.put(A[: 4 - number], namespace=number)
    assert [finding.get("differences") for finding in explain(master, A[:3])] == [
        {"dtype": ("half", "fp8")},
        {"dtype": ("half", "fp8"), "vllm": ("1", "2")},
        None,  # Another cache group of the same engine has the same keys.
    ]


@pytest.mark.parametrize(
    ("field", "reason"),
    [("tenant_id", "other_tenant"), ("cache_prefix", "other_tenant"), ("dtype", "other_namespace")],
)
def test_a_block_of_another_tenant_has_a_reason_of_its_own(field, reason):
    master = Master(4 * BLOCK_BYTES)
    describe(master, 0, "llama", weights="w")
    describe(master, 1, "llama", weights="w", **{field: "theirs"})
    master.put(A, namespace=1)
    admit(master, A)
    assert counted(master) == {reason: 4}
    [finding] = explain(master, A[:1])
    assert (finding["reason"], finding["differences"]) == (reason, {field: (None, "theirs")})


def test_explain_has_words_for_every_reason():
    assert {*REASONS} <= _REASON_TEXTS.keys()


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("seed", range(4))
def test_every_key_has_the_reason_of_what_last_happened_to_it(seed, eviction):
    rng, master = random.Random(seed), Master(12 * BLOCK_BYTES, seed=seed, eviction=eviction)
    keys = chain("key", 24)
    expected, seen = dict.fromkeys(keys, "never_stored"), set()
    for _ in range(100):
        key, action = rng.choice(keys), rng.choice([*["put"] * 6, "fail", "huge", "purge", "drop"])
        was_present = expected[key] == "present"
        if action == "put":
            master.put([key])
            expected[key] = "present"
        elif action == "fail" and not was_present:
            master.commit(*master.reserve([key]), written=False)
            expected[key] = "write_abandoned"
        elif action == "huge" and not was_present:
            master.put([key], size=13 * BLOCK_BYTES)
            expected[key] = "write_refused"
        elif action == "purge" and was_present:
            purge(master, [key])
            expected[key] = "purged"
        elif action == "drop" and was_present:
            master.remove([key])
            expected[key] = "checksum"
        master.wait(4)
        for key, is_present in zip(keys, master.present(keys), strict=True):
            if expected[key] == "present" and not is_present:
                expected[key] = "evicted"
        assert reasons(master, keys) == [*expected.values()]
        seen.update(expected.values())
    assert len(seen) == 7


def test_tombstones_are_bounded_and_the_oldest_are_forgotten():
    table, rng = Master().core.table, random.Random(0)
    batches = [rng.randbytes(32 << 16) for _ in range(16)]  # Four times the bound.
    for keys in batches:
        table.note_refused(namespace_id(0), keys)

    def remembered(keys):
        rows = table.diagnose(namespace_id(0), keys, b"", False)
        return sum(row[1] for row in rows if row[0].name == "write_refused") / (len(keys) // 32)

    shares = [*map(remembered, batches)]
    assert shares[-1] > 0.99 and shares[0] < 0.01 and 3.9 < sum(shares) < 4.01
    assert remembered(rng.randbytes(32 << 16)) == 0


def test_an_agent_that_polls_counts_its_misses_once():
    master = Master(4 * BLOCK_BYTES)
    describe(master, 0)
    master.put(A[:1])
    for _ in range(50):
        master.present(A)
        master.locate(A)
        master.wait(1)
    assert counted(master) == {"never_stored": 3}
    master.wait(5)
    master.locate(A)
    assert counted(master) == {"never_stored": 6}


def test_a_block_after_a_missing_one_takes_its_reason_and_a_late_one_was_unfinished():
    master = Master(4 * BLOCK_BYTES)
    describe(master, 0, "llama")
    master.put(A)
    purge(master, A[1:2])
    master.locate(A + B)
    assert counted(master) == {}
    admit(master, A + B)
    assert counted(master) == {"write_unfinished": 1, "purged": 3, "never_stored": 4}


def test_models_are_bounded_in_number_and_their_figures_add_up():
    master = Master(8 * BLOCK_BYTES)
    for number in range(MAX_MODELS + 10):
        describe(master, number, f"model {number}")
        admit(master, namespace=number, held_tokens=10, hit_tokens=32)
        master.put(A, namespace=number)
        master.wait(3)
    master.put(A, namespace=200)
    describe(master, 0, "a second name")
    purge(master)
    status, totals = master.status(), Counter()
    rows = {row.pop("model"): row for row in status["models"]}
    for row in rows.values():
        totals.update(row)
    assert len(rows) == MAX_MODELS + 2
    assert rows["model 0"] == {
        "lookup_tokens": 90, "hit_tokens": 32, "used_bytes": 0, "evictions": 4
    }  # fmt: skip
    assert (rows["(others)"]["hit_tokens"], rows["(none)"]["used_bytes"]) == (320, 4 * BLOCK_BYTES)
    assert totals["evictions"] == status["evictions"]
    assert totals["used_bytes"] == status["used_bytes"]


def test_paused_loads_miss_in_that_namespace_alone():
    master = Master(16 * BLOCK_BYTES)
    describe(master, 0)
    master.put(A[:2])
    master.put(A, namespace=1)
    pause(master, 0, loads=True)
    assert master.present(A) == [False] * 4 and master.locate(A).tickets == bytes(4 * 24)
    assert counted(master) == {"paused": 2, "never_stored": 2}
    assert master.present(A, namespace=1) == [True] * 4
    assert master.put(A) == [pb.PRESENT] * 2 + [pb.STORED] * 2
    pause(master, 0, loads=True, undo=True)
    assert master.present(A) == [True] * 4


def test_paused_saves_grant_and_evict_nothing_but_let_a_begun_write_end():
    master = Master(2 * BLOCK_BYTES)
    begun = master.reserve(A[:2])
    pause(master, saves=True)
    assert master.commit(*begun) == [pb.STORED] * 2
    master.wait(3)
    assert master.put(A[:3]) == [pb.PRESENT, pb.PRESENT, pb.PAUSED]
    assert master.put(B, namespace=1) == [pb.PAUSED] * 4
    assert reasons(master, A) == ["present", "present", "write_refused", "never_stored"]
    status = master.status()
    assert (status["puts"]["paused"], status["evictions"]) == (5, 0)
    assert not any(status["failures"].values())


def test_only_an_undo_for_the_whole_pool_ends_its_pause_and_that_ends_the_namespaces_too():
    master = Master()
    pause(master, 1, 2, loads=True, saves=True)
    pause(master, loads=True)
    assert pause(master, 1, loads=True, undo=True).all_loads
    assert not pause(master, loads=True, undo=True).all_loads
    assert master.status()["paused"] == {
        "loads": [],
        "saves": [namespace_id(1).hex(), namespace_id(2).hex()],
    }


def test_a_new_master_gives_its_first_node_time_to_bring_the_pauses():
    master = Master()
    master.wait(1.9)
    assert master.core.delays_admin_commands
    master.wait(0.2)
    assert not master.core.delays_admin_commands


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_a_new_master_takes_the_latest_pauses_in_whatever_order_the_nodes_return(order):
    def join(master, segment):
        session = master.core.sessions.open(SessionState(segment).greeting)
        SessionState(segment).apply(master.core.sessions.take_orders(session))

    old, new = Master(), Master()
    nodes = [
        pb.Node(segment_id=n, capacity_bytes=BLOCK_BYTES, port=1, protocol="tcp") for n in range(3)
    ]
    segments = [LentSegment(node, Ledger()) for node in nodes]
    pause(old, loads=True)
    pause(old, 1, saves=True)
    join(old, segments[1])
    pause(old, loads=True, undo=True)
    join(old, segments[2])
    for number in order:
        join(new, segments[number])
    assert new.status()["paused"] == {"loads": [], "saves": [namespace_id(1).hex()]}


def test_malformed_messages_are_refused_and_change_nothing():
    master = Master()
    ids = [number.to_bytes(16, "big") for number in range(MAX_PAUSED)]
    master.core.pauses.apply(pb.PauseRequest(saves=True, namespace_ids=ids), 0)
    before = master.status()
    for call in (
        lambda: pause(master, 1, loads=True, saves=True),
        lambda: master.core.pauses.apply(pb.PauseRequest(loads=True, namespace_ids=[b""]), 0),
        lambda: explain(master, [b"short"]),
        lambda: explain(master, A * 257),
        lambda: admit(master, held_tokens=60, hit_tokens=60),
        lambda: admit(master, stranded_blocks=1),
        lambda: admit(master, request_id="x" * 1025),
    ):
        with pytest.raises(BadRequest):
            call()
    assert master.status() == before
