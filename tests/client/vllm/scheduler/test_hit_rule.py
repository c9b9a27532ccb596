"""The search for the longest hit agrees with trying every length."""

import random
from types import SimpleNamespace

import pytest

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._cache_groups import CacheGroup, _kind_of
from kvpool_client.vllm._scheduler.hit_rule import HitBounds, HitRule

HASH_TOKENS = 4
SKIPPED_TOKENS = {
    "full": lambda tokens: 0,
    "window": lambda tokens: max(0, tokens - 21),
    "chunked": lambda tokens: tokens // 48 * 48,
    "state": lambda tokens: tokens - 1,
}


def manager_of(kind):
    return SimpleNamespace(get_num_skipped_tokens=SKIPPED_TOKENS[kind])


@pytest.mark.parametrize("kind", SKIPPED_TOKENS)
def test_a_manager_of_an_unknown_class_is_known_by_what_it_skips(kind):
    assert _kind_of(manager_of(kind)) == kind


def can_resume(group, stored, local_tokens, hit, next_tokens):
    """Whether the pool has each token that the group reads. A key is a number of tokens."""
    size = group.block_tokens
    read = range(max(local_tokens, SKIPPED_TOKENS[group.kind](hit)), hit)
    keys = {(token // size + 1) * size for token in read}
    keys = {key for key in keys if key <= hit} | ({hit + next_tokens} if next_tokens else set())
    if hit % size and not next_tokens:
        keys.add(hit)
    return keys <= stored


def test_the_longest_hit_is_the_longest_that_every_group_can_resume_from():
    lengths = set()
    for seed in range(1500):
        rng = random.Random(seed)
        allows_tails, drops = rng.random() < 0.4, rng.random() < 0.4
        kinds = ["state"] if allows_tails else rng.sample([*SKIPPED_TOKENS], rng.randint(0, 3))
        groups = [
            CacheGroup(2 * index, kind, manager_of(kind), rng.choice([8, 16]), HASH_TOKENS, False)
            for index, kind in enumerate(rng.sample(["full", *kinds], 1 + len(kinds)))
        ]
        rule = HitRule(groups, drops_last_block=drops, allows_tails=allows_tails)
        stored = {}
        for group in groups:
            share = 0.98 if group.kind == "full" else rng.choice([0.3, 0.8, 1])
            stored[group.number] = {n for n in range(4, 201, 4) if rng.random() < share}

        def outcomes(group, step, stored=stored):
            keys = range(step, 201, step)
            return bytes(pb.PRESENT if n in stored[group.number] else pb.ABSENT for n in keys)

        bounds = HitBounds(rng.choice([0, 0, 16, 64]), rng.randint(64, 200))
        found = rule.longest_hit(
            {group.number: outcomes(group, group.block_tokens) for group in groups},
            {group.number: outcomes(group, HASH_TOKENS) for group in rule.groups_with_tails},
            bounds,
        )
        possible = [bounds.local_tokens]
        for hit in range(bounds.local_tokens + 4, bounds.max_tokens + 1, 4):
            # The ways to show that the next tokens match: a whole block, or one more hash.
            for unit in [None] * (hit % rule.alignment == 0) + [HASH_TOKENS] * allows_tails:
                possible += [hit] * all(
                    can_resume(
                        group,
                        stored[group.number],
                        bounds.local_tokens,
                        hit,
                        (unit or group.block_tokens) * (drops and group.kind == "full"),
                    )
                    for group in groups
                )
        assert found.tokens == max(possible), seed
        lengths.add(found.tokens)
    assert len(lengths) > 40
