"""Compares the index and the allocator, over random steps, with a model made of dictionaries."""

import itertools
import random

import numpy as np
import pytest
from support.core import BLOCK_BYTES, Master, chain, places_of, tickets_of

from kvpool_client._proto import kvpool_pb2 as pb


def footprint(size):
    """The bytes that a block takes in a segment: its size, rounded up to a multiple of 64."""
    return size + -size % 64


class Model:
    """The blocks that a master should hold, and random steps that act on both.

    It does not choose what to evict. It checks that what the master evicted was allowed.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.master = Master(14 * BLOCK_BYTES, 6 * BLOCK_BYTES, seed=seed)
        trunks = [chain(f"trunk {n}", self.rng.randint(1, 5)) for n in range(3)]
        self.prompts = [
            self.rng.choice(trunks) + chain(n, self.rng.randint(1, 7)) for n in range(9)
        ]
        self.keys = list(dict.fromkeys(itertools.chain(*self.prompts)))
        self.descendants = {key: set() for key in self.keys}
        for prompt in self.prompts:
            for i, key in enumerate(prompt):
                self.descendants[key].update(prompt[i + 1 :])
        self.stored, self.writing = {}, {}  # (namespace, key) to (write id, places).
        self.reservations = []
        self.stored_count = 0

    def step(self):
        steps = [self.reserve] * 5 + [self.commit] * 5
        steps += [self.read, self.drop, self.expire_reservations]
        step = self.rng.choice(steps if self.rng.random() < 0.98 else [self.replace_segment])
        step()
        self.check()

    def reserve(self):
        namespace, prompt = self.rng.randrange(2), self.rng.choice(self.prompts)
        keys = prompt[: self.rng.randint(1, len(prompt))]
        sizes = [
            self.rng.choice(
                [1, 100, BLOCK_BYTES, BLOCK_BYTES, 3 * BLOCK_BYTES + 7, 15 * BLOCK_BYTES]
            )
            for _ in keys
        ]
        request, reply = self.master.reserve(keys, sizes, lease_s=1, namespace=namespace)
        rows = zip(keys, sizes, reply.outcomes, tickets_of(reply), places_of(reply), strict=True)
        for key, size, outcome, ticket, places in rows:
            if (namespace, key) in self.stored:
                assert outcome == pb.PRESENT
            elif (namespace, key) in self.writing:
                assert outcome == pb.BUSY
            elif size > 14 * BLOCK_BYTES:
                assert outcome == pb.TOO_LARGE
            elif outcome != pb.NO_SPACE:
                assert outcome == pb.GRANTED
                assert size <= sum(length for *_, length in places) <= footprint(size)
                self.writing[namespace, key] = (ticket["write_id"], places)
        self.reservations.append((namespace, keys, request, reply))

        evicted = self.stored.keys() - self.present()
        assert not evicted or {pb.GRANTED, pb.NO_SPACE} & set(reply.outcomes)
        for victim_namespace, victim in evicted:
            assert victim_namespace != namespace or victim not in keys
            del self.stored[victim_namespace, victim]
        for victim_namespace, victim in evicted:
            assert not any(
                (victim_namespace, key) in self.stored for key in self.descendants[victim]
            )

    def commit(self):
        if not self.reservations:
            return
        namespace, keys, request, reply = self.rng.choice(self.reservations[-4:])
        written = np.array([self.rng.random() < 0.95 for _ in keys])
        outcomes = self.master.commit(request, reply, written)
        for key, ticket, is_written, outcome in zip(
            keys, tickets_of(reply), written, outcomes, strict=True
        ):
            name, write_id = (namespace, key), ticket["write_id"]
            if not write_id:
                continue
            if self.writing.get(name, [0])[0] == write_id:
                assert outcome == (pb.STORED if is_written else pb.TRANSFER_FAILED)
                block = self.writing.pop(name)
                if is_written:
                    self.stored[name] = block
                    self.stored_count += 1
            else:
                is_repeat = self.stored.get(name, [0])[0] == write_id
                assert outcome == (pb.STORED if is_repeat else pb.EXPIRED)

    def read(self):
        namespace, keys = self.rng.randrange(2), self.rng.choice(self.prompts)
        reply = self.master.locate(keys, namespace=namespace)
        for key, ticket, places in zip(keys, tickets_of(reply), places_of(reply), strict=True):
            assert (ticket["write_id"], places) == self.stored.get((namespace, key), (0, []))

    def drop(self):
        namespace, key = self.rng.randrange(2), self.rng.choice(self.keys)
        self.master.remove([key], namespace=namespace)
        self.stored.pop((namespace, key), None)

    def expire_reservations(self):
        self.master.wait(1.2)
        self.writing.clear()
        self.master.wait(3.1)
        places = [place for _, places in self.stored.values() for place in places]
        assert self.master.status()["used_bytes"] == sum(footprint(size) for *_, size in places)

    def replace_segment(self):
        segment = self.master.segments.pop(self.rng.randrange(2))
        self.master.core.segments.remove(segment)
        for blocks in (self.stored, self.writing):
            for name in [n for n, (_, places) in blocks.items() if places[0][0] == segment.slot]:
                del blocks[name]
        self.master.segments.append(self.master.add_node(segment.description.capacity_bytes))

    def present(self):
        return {
            (namespace, key)
            for namespace in range(2)
            for key in itertools.compress(
                self.keys, self.master.present(self.keys, namespace=namespace)
            )
        }

    def check(self):
        assert self.present() == self.stored.keys()
        capacities = {s.slot: s.description.capacity_bytes for s in self.master.segments}
        blocks = (*self.stored.values(), *self.writing.values())
        places = sorted(place for _, places in blocks for place in places)
        assert all(offset + size <= capacities[slot] for slot, offset, size in places)
        for (slot, offset, size), following in itertools.pairwise(places):
            assert (slot, offset + size) <= following[:2]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 30))]
)
def test_the_table_agrees_with_the_model(seed):
    model = Model(seed)
    for _ in range(700):
        model.step()
    assert model.stored_count > 50
    assert model.master.status()["evictions"] > 10

    model.expire_reservations()
    for namespace in range(2):
        model.master.remove(model.keys, namespace=namespace)
    assert model.master.core.table.entries == 0
    _, reply = model.master.reserve(chain("whole", 1), 14 * BLOCK_BYTES)
    assert [len(places) for places in places_of(reply)] == [1]
