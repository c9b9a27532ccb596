"""Both eviction policies, and the estimate of the hit rate at other capacities."""

import itertools
import random

import numpy as np
import pytest
from support.pool import read_samples, run_kvpool

from kvpool_client import Agent
from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._common.protocol.constants import COPY_S, TICKET
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Caller, EvictionPolicy, Table

BLOCK_BYTES = 4096


class NumberedTable:
    """A native table whose keys and namespaces are numbers, on a clock that the test moves."""

    def __init__(self, eviction, *segment_blocks):
        self.table = Table(1, EvictionPolicy[eviction], copy_timeout_s=COPY_S)
        self.now_ms = 0
        for slot, blocks in enumerate(segment_blocks):
            self.table.add_segment(slot, blocks * BLOCK_BYTES)

    def wait(self, ms=3000):
        self.now_ms += ms
        self.table.advance(self.now_ms)

    def has(self, ids, namespace=1):
        return [
            outcome == pb.PRESENT
            for outcome in self.table.lookup(namespace_id(namespace), pack(ids))
        ]

    def locate(self, ids, namespace=1):
        """How many leading blocks are present."""
        outcomes, *_ = self.table.locate(namespace_id(namespace), pack(ids), Caller())
        return (outcomes + bytes([pb.ABSENT])).index(pb.ABSENT)

    def reserve(self, ids, after=(), namespace=1, size=BLOCK_BYTES):
        sizes = size.to_bytes(4, "little") * len(ids)
        return self.table.reserve(
            namespace_id(namespace), pack(ids), sizes, pack(after), (1, 1), 600_000, Caller()
        )

    def commit(self, ids, answer, namespace=1):
        write_ids = np.frombuffer(answer[1], TICKET)["write_id"].tobytes()
        return set(
            self.table.commit(namespace_id(namespace), pack(ids), write_ids, b"\1" * len(ids))
        )

    def put(self, ids, after=(), namespace=1, size=BLOCK_BYTES):
        """Returns whether every block is in the table afterwards."""
        outcomes = self.commit(ids, self.reserve(ids, after, namespace, size), namespace)
        return outcomes <= {pb.STORED, pb.PRESENT}

    @property
    def estimate(self):
        """The estimated hit rates, by multiple of the capacity."""
        return dict(self.table.estimated_hit_rates)


def namespace_id(number):
    return bytes([number]) * 16


def pack(ids):
    return np.repeat(np.array(ids, np.uint64), 4).tobytes()


def chats(count, seed=0):
    """Prompts of forty live conversations under one system prompt, among long one-off prompts."""
    rng, ids = random.Random(seed), itertools.count(1)
    live = [[0] for _ in range(40)]
    for _ in range(count):
        if rng.random() < 0.5:
            yield [0, *itertools.islice(ids, rng.randint(16, 30))]
            continue
        chat = rng.choice(live)
        if len(chat) > 20:
            del chat[1:]
        chat += itertools.islice(ids, rng.randint(1, 3))
        yield list(chat)


# Each of these makes one request's calls as some client does, and returns how many blocks hit.


def serve_plainly(pool, prompt):
    hit = pool.locate(prompt)
    pool.put(prompt)
    return hit


def serve_after_waiting_and_in_chunks(pool, prompt):
    hit = pool.locate(prompt)
    for _ in range(4):
        pool.wait(1500)
        pool.locate(prompt)
    for at in range(0, len(prompt), 4):
        pool.wait(1000)
        pool.put(prompt[at : at + 4], prompt[:at][-1:])
    return hit


def serve_without_locating(pool, prompt):
    hit = [*pool.has(prompt), False].index(False)
    pool.put(prompt)
    return hit


def serve_hits_and_put_the_rest(pool, prompt):
    hit = [*pool.has(prompt), False].index(False)
    pool.locate(prompt[:hit])
    pool.put(prompt[hit:], prompt[:hit][-1:])
    return hit


WAYS_TO_SERVE = [
    serve_plainly,
    serve_after_waiting_and_in_chunks,
    serve_without_locating,
    serve_hits_and_put_the_rest,
]


def hit_rate(pool, prompts, serve=serve_plainly):
    hits = blocks = 0
    for prompt in prompts:
        pool.wait()
        hits += serve(pool, prompt)
        blocks += len(prompt)
    return hits / blocks


@pytest.fixture(params=EVICTIONS)
def eviction(request):
    return request.param


@pytest.mark.parametrize("wait_ms", [0, 3000], ids=["leased", "idle"])
def test_a_full_pool_always_evicts_and_takes_tails_first(eviction, wait_ms):
    pool, rng, prompts = NumberedTable(eviction, 900, 900), random.Random(1), []
    for number, prompt in enumerate(chats(1500)):
        namespace = 1 + prompt[1] % 3
        pool.wait(wait_ms)
        pool.locate(prompt, namespace)
        assert pool.put(prompt, namespace=namespace, size=namespace * BLOCK_BYTES // 4)
        prompts.append((prompt, namespace))
        for old in rng.choices(prompts[-200:], k=3):
            present = pool.has(*old)
            assert present == sorted(present, reverse=True), number
    assert pool.table.totals.evicted_blocks > 10_000
    assert pool.table.entries == pool.table.usage(0)[0] + pool.table.usage(1)[0]


def test_unfinished_blocks_and_their_prefixes_stay(eviction):
    pool = NumberedTable(eviction, 6)
    pool.put([1, 2])
    answer = pool.reserve([3, 4], after=[2])
    for other in range(100, 200):
        pool.wait()
        assert pool.put([other])
    assert pool.commit([3, 4], answer) == {pb.STORED}
    assert all(pool.has([1, 2, 3, 4]))


def test_a_prompt_longer_than_the_pool_keeps_its_head(eviction):
    pool = NumberedTable(eviction, 3)
    pool.put([1, 2])
    assert list(pool.reserve([1, 2, 3, 4])[0]) == [pb.PRESENT, pb.PRESENT, pb.GRANTED, pb.NO_SPACE]


def test_leased_blocks_are_evicted_last(eviction):
    pool = NumberedTable(eviction, 20)
    for block in range(20):
        pool.put([block])
    pool.wait()
    pool.locate([3])
    for block in range(100, 119):
        pool.put([block])
    assert all(pool.has([3, *range(100, 119)]))


def test_eviction_goes_on_as_segments_leave_and_join(eviction):
    pool = NumberedTable(eviction, 300, 300)
    for number, prompt in enumerate(chats(1200)):
        if number % 100 == 50:
            pool.table.remove_segment(number // 100 % 2)
        if number % 100 == 99:
            pool.table.add_segment(number // 100 % 2, 300 * BLOCK_BYTES)
        pool.wait()
        pool.locate(prompt)
        assert pool.put(prompt)
    assert pool.put(range(10**6, 10**6 + 600))  # Every older block could be evicted.
    assert pool.table.entries == 600


@pytest.mark.parametrize("serve", WAYS_TO_SERVE)
def test_adaptive_learns_that_one_off_prompts_do_not_return(serve):
    lru = hit_rate(NumberedTable("lru", 500), chats(2000), serve)
    assert hit_rate(NumberedTable("adaptive", 500), chats(2000), serve) > lru + 0.08


def test_adaptive_keeps_part_of_a_loop_that_defeats_lru():
    loop = [range(10 * n, 10 * n + 10) for n in range(100)] * 30
    assert hit_rate(NumberedTable("lru", 500), loop) == 0
    assert hit_rate(NumberedTable("adaptive", 500), loop) > 0.35


def test_adaptive_follows_a_change_of_workload():
    rng = random.Random(0)
    recent = [[10**6 + n // 4 - int(rng.expovariate(0.02))] for n in range(6000)]
    rates = {}
    for eviction in EVICTIONS:
        pool = NumberedTable(eviction, 150)
        hit_rate(pool, chats(2000))
        rates[eviction] = hit_rate(pool, recent)
    assert rates["adaptive"] > rates["lru"] - 0.03


@pytest.mark.parametrize("serve", WAYS_TO_SERVE)
def test_a_request_is_one_use_however_it_calls(eviction, serve):
    pool = NumberedTable(
        eviction, 2000
    )  # Every key is sampled, and eight times this holds them all.
    hit_rate(pool, chats(500), serve)
    uses = [block for prompt in chats(500) for block in prompt]
    assert pool.estimate[8] == pytest.approx(1 - len(set(uses)) / len(uses), abs=1e-9)


def test_generated_blocks_are_not_misses_but_can_be_hits(eviction):
    pool = NumberedTable(eviction, 100)
    serve_plainly(pool, [1, 2])
    for block in (3, 4, 5):
        pool.put([block], after=[block - 1])
    serve_plainly(pool, [1, 2, 3, 4, 5, 6])
    assert pool.estimate[2] == 5 / 8


def test_a_lookup_is_not_a_use(eviction):
    pool = NumberedTable(eviction, 100)
    pool.has([1])
    assert pool.estimate == {}


def test_the_estimate_predicts_the_hit_rate_after_a_segment_joins(eviction):
    small, grown = NumberedTable(eviction, 400), NumberedTable(eviction, 400)
    hit_rate(small, chats(2000))
    hit_rate(grown, chats(50, seed=1))
    grown.table.add_segment(1, 400 * BLOCK_BYTES)
    actual = hit_rate(grown, ([block + 10**6 for block in prompt] for prompt in chats(2000)))
    assert small.estimate[2] == pytest.approx(actual, abs=0.02)
    assert grown.estimate[1] == pytest.approx(actual, abs=0.02)


def test_the_estimate_weighs_blocks_by_size():
    pool = NumberedTable("lru", 100)
    # The blocks take three times the capacity.
    for _, block, namespace in itertools.product(range(10), range(60), (1, 2)):
        pool.put([block], namespace=namespace, size=BLOCK_BYTES * (1, 4)[namespace - 1])
    assert pool.estimate == pytest.approx({0.5: 0, 1: 0, 2: 0, 4: 0.9, 8: 0.9})


def test_a_live_master_shows_its_policy_and_estimate(cluster):
    master = cluster.serve("1MB", env={"KVPOOL_EVICTION": "adaptive"})
    with Agent(master.address, "estimate", 10) as agent:
        agent.put(["y", "z"], [bytes(BLOCK_BYTES)] * 2)
        for _ in range(3):
            agent.get(["a", "b"], [bytearray(BLOCK_BYTES), bytearray(BLOCK_BYTES)])
            agent.put(["a", "b"], [bytes(BLOCK_BYTES)] * 2)
    status = master.status()
    assert status["eviction"] == "adaptive"
    assert status["estimated_hit_rate"] == dict.fromkeys(["0.5", "1", "2", "4", "8"], 0.5)
    assert read_samples(master.metrics_text())["kvpool_estimated_hit_rate", "8"] == 0.5
    assert "50.0% at 8x" in run_kvpool("status", "--master", master.address).stdout


def test_a_master_refuses_an_unknown_policy():
    addresses = ("--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
    result = run_kvpool("master", *addresses, "--eviction", "fifo")
    assert result.returncode == 2 and "lru, adaptive" in result.stderr
