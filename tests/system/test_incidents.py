"""Tests `kvpool explain` and `kvpool pause` against real daemons."""

import json
import re
from pathlib import Path

import pytest
from support.pool import read_samples, run_kvpool, wait_until

from kvpool_client import Agent, PutOutcome
from kvpool_server.master.observe.misses import REASONS


def test_the_manual_has_every_reason():
    text = (Path(__file__).parents[2] / "docs/incidents.md").read_text()
    table = text.partition("### Reasons")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == sorted(REASONS)


@pytest.mark.slow
def test_keys_are_explained_to_a_person_a_program_and_prometheus(cluster):
    pool, block = cluster.serve("64KB"), bytes(20_000)
    with Agent(pool.address, "demo") as agent, Agent(pool.address, "de\x1bmo") as other:
        agent.put(["old"], [block])
        other.put(["theirs"], [block])
        agent.put(["new", "newer"], [block] * 2)
        keys = ["new", "old", "theirs", "unheard\x1bof"]
        assert agent.exists(keys) == [True, False, False, False]

    text = run_kvpool("explain", "demo", "--master", pool.address, "--key", *keys).stdout
    assert f"'new': present ({pool.name})" in text
    assert re.search(r"'old': evicted \d+ s ago", text)
    assert r"name is 'demo' here and 'de\x1bmo' there" in text
    assert "never stored, or forgotten" in text and "\x1b" not in text
    ran = run_kvpool("explain", "demo", "--master", pool.address, "--json", "--key", "old")
    assert json.loads(ran.stdout)["namespaces"][0]["keys"][0]["reason"] == "evicted"
    samples = read_samples(pool.metrics_text())
    assert samples["kvpool_misses_total", "evicted"] == 1
    assert sum(samples["kvpool_misses_total", reason] for reason in REASONS) == 3
    assert samples["kvpool_model_evictions_total", "(none)"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["explain", "cmpl-unknown"], "no recent request has that id"),
        (["explain", "x" * 1025], "1,024 bytes"),
        (["explain", "nowhere", "--key", "k"], "knows no namespace"),
        (["explain", "demo", "--key", "k" * 5000], "4096"),
        (["pause", "loads", ""], "knows no namespace"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(pool, arguments, words):
    ran = run_kvpool(*arguments, "--master", pool.address)
    assert ran.returncode == 2 and words in ran.stderr and "Traceback" not in ran.stderr


@pytest.mark.slow
def test_a_pause_is_reported_stops_an_agent_and_survives_a_restart_of_all(
    cluster, caplog, tmp_path
):
    master, into = cluster.master(), bytearray(b"?")
    node = cluster.node(master, "1MB", "--segment-dir", tmp_path / "segments")

    def kvpool(*arguments):
        return run_kvpool(*arguments, "--master", master.address)

    with Agent(master.address, "demo", 10) as agent:
        agent.put(["a"], [b"a"])
        assert kvpool("pause", "saves", "demo").returncode == 0
        assert agent.put(["a", "b"], [b"a", b"b"]) == [PutOutcome.PRESENT, PutOutcome.PAUSED]
        assert agent.get(["a"], [into]) == [True]
        assert kvpool("pause", "loads").returncode == 0
        assert (agent.get(["a"], [into]), into, agent.match_prefix(["a"])) == ([False], b"\0", 0)
        assert not caplog.records

        assert kvpool("status").stdout.startswith("PAUSED     loads in every namespace\nPAUSED")
        ran = kvpool("pause", "both", "demo", "--undo")
        assert ran.returncode == 1 and "loads stay paused" in ran.stderr
        samples = read_samples(master.metrics_text())
        assert (samples["kvpool_paused", "loads"], samples["kvpool_paused", "saves"]) == (1, 0)

        master.wait_until_logged()
        for daemon in (master, node):
            daemon.kill()
        for daemon in (master, node):
            daemon.start()
        wait_until(lambda: master.status()["blocks"] == 1)
        master.wait_until_rebuilt()
        assert master.status()["paused"] == {"loads": ["*"], "saves": []}
        assert agent.get(["a"], [into]) == [False]
        assert kvpool("pause", "loads", "--undo").returncode == 0
        assert agent.get(["a"], [into]) == [True]
