"""Runs a brief chaos test, and proves that its checks can fail."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from system.chaos.__main__ import why_unavailable
from system.chaos.checker import CallChecker
from system.chaos.growth import leaks
from system.chaos.load import blocks_of, wrong_blocks
from system.chaos.plan import plan


@pytest.mark.slow
@pytest.mark.alone
def test_a_pool_keeps_its_promises_through_a_brief_chaos_run(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    command = [
        sys.executable,
        "-m",
        "system.chaos",
        "--seconds=24",
        "--seed=1",
        f"--logs={tmp_path}",
    ]
    ran = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, timeout=240
    )
    report = ran.stdout.decode()
    print(report)
    assert ran.returncode == 0
    assert all(kind in report for kind in ("kill", "freeze", "cut", "unplug"))


def test_a_seed_fixes_the_faults():
    assert plan(7, 600) == plan(7, 600) != plan(8, 600)


def test_one_wrong_byte_is_seen_in_a_hit_and_in_a_miss():
    blocks = blocks_of(0)[:2]
    into = np.stack([blocks[0], np.zeros_like(blocks[1])])
    assert wrong_blocks(into, blocks, [True, False]) == 0
    into[:, -1, -1] ^= 1
    assert wrong_blocks(into, blocks, [True, False]) == 2


def test_wrong_bytes_and_late_or_endless_calls_are_problems():
    class Agent(SimpleNamespace):
        __hash__ = object.__hash__

    checker, agent = CallChecker(), Agent(name="a", seconds_awake=lambda start, end: end - start)

    def on_report(at, **report):
        checker.on_report(agent, json.dumps({"thread": "0", "at": at, **report}))

    on_report(-20, begins="get")
    on_report(-17, ends="get")
    on_report(-17, wrong=0)
    assert checker.problems == []
    on_report(-17, wrong=1)
    on_report(-17, begins="match_prefix")
    on_report(-15, ends="match_prefix")
    on_report(-15, begins="put")
    checker.end_open_calls(agent)
    wrong, late, endless = checker.problems
    assert "wrong bytes" in wrong and "match_prefix" in late and "put" in endless


def test_steady_growth_is_a_leak_and_one_peak_is_not():
    def samples(counts):
        return [{"node": {"MiB": 50, "descriptors": count, "threads": 9}} for count in counts]

    assert leaks(samples([20] * 11 + [90])) == []
    assert leaks(samples(range(20, 44, 2))) == ["node grew from 23 to 39 descriptors"]
