"""An agent's `ttl_s`, `retain_s`, `tags`, `retain` and `prefetch`."""

import pytest
from support.blocks import count_hits, names, put_all, value_of
from support.pool import wait_until

from kvpool_client import Agent, PutOutcome

KEYS = names("a", 3)
VALUES = [value_of(key, 10_000) for key in KEYS]


def test_blocks_expire_and_are_retained(agent):
    assert (
        agent.put(KEYS, VALUES, ttl_s=60, tags=iter(["x", "x", "\0é\n"])) == [PutOutcome.STORED] * 3
    )
    assert agent.retain([*KEYS[:2], "absent", KEYS[2]], 60) == 2
    assert agent.retain(KEYS, 0) == 0
    assert agent.prefetch(KEYS) is None and count_hits(agent, KEYS) == 3
    agent.put(["brief"], [b"x"], ttl_s=0.05)
    wait_until(lambda: agent.exists(["brief"]) == [False])


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"ttl_s": 0}, "above 0"),
        ({"ttl_s": "60"}, "number of seconds"),
        ({"ttl_s": True}, "number of seconds"),
        ({"ttl_s": float("nan")}, "366 days"),
        ({"retain_s": -1}, "366 days"),
        ({"retain_s": 10**400}, "366 days"),
        ({"tags": "chat-17"}, r"write \[tag\]"),
        ({"tags": [17]}, "must be text"),
        ({"tags": [""]}, "1 to 128 bytes"),
        ({"tags": ["é" * 65]}, "1 to 128 bytes"),
        ({"tags": ["\ud800"]}, "UTF-8"),
        ({"tags": map(str, range(10**9))}, "at most 8"),
    ],
)
def test_a_bad_policy_is_refused_and_nothing_is_stored(pool, namespace, policy, words):
    with Agent(pool.address, namespace, 10) as agent:
        with pytest.raises((TypeError, ValueError), match=words):
            agent.put(KEYS, VALUES, **policy)
        assert not any(agent.exists(KEYS))


def test_the_longest_tags_fit_for_many_suppliers(agent):
    for number in range(12):
        tags = [f"{number} {each}".ljust(128) for each in range(8)]
        assert PutOutcome.NO_SPACE not in agent.put(KEYS, VALUES, tags=tags)
    assert count_hits(agent, KEYS) == 3


def test_nothing_is_saved_under_a_policy_that_the_master_ignores(agent):
    put_all(agent, KEYS[:1])
    exchange = agent._master.exchange

    def as_an_old_master(requests, **keywords):
        for request in requests:
            request.ClearField("policy")
        return exchange(requests, **keywords)

    agent._master.exchange = as_an_old_master
    assert agent.put(KEYS, VALUES, ttl_s=60) == [PutOutcome.POLICY_UNSUPPORTED] * 3
    assert agent.put(KEYS[:1], VALUES[:1], tags=["x"]) == [PutOutcome.POLICY_UNSUPPORTED]
    put_all(agent, KEYS[1:])  # The tickets were given back.


@pytest.mark.slow
def test_a_refused_retention_is_logged(cluster, caplog):
    with Agent(cluster.serve("1MB", "--retain-share", "0.02").address, timeout_s=10) as agent:
        assert agent.put(KEYS, VALUES, retain_s=60) == [PutOutcome.STORED] * 3
    assert "1 blocks were not retained" in caplog.text
