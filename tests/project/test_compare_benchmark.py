"""The benchmark that compares the checkout with a commit lists what got slower, and only that."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("benchmarks.compare")


def test_only_a_steady_slowdown_is_listed(compare, capsys):
    def ours(number):
        noisy = 3.0 if number % 2 else 0.5
        return {"Slower, ms": 1.2, "Faster, ms": 0.5, "Much the same, ms": 1.02, "Noisy, ms": noisy}

    compare.report(compare.take_turns(ours, lambda n: dict.fromkeys(ours(n), 1.0)), "abc")
    assert capsys.readouterr().out.endswith("Slower than abc:\n- Slower, by 20%\n")


def test_the_first_round_does_not_count_and_the_sides_go_first_in_turn(compare, capsys):
    order = []

    def side(name, first_cost):
        return lambda number: order.append(name) or {"Work, ms": 1.0 if number else first_cost}

    changes = compare.take_turns(side("ours", 100.0), side("theirs", 1.0))
    assert order[:4] == ["theirs", "ours", "ours", "theirs"]
    assert changes[0].ours == [1.0] * compare.ROUNDS
    compare.report(changes, "abc")
    assert capsys.readouterr().out.endswith("Nothing is slower than abc.\n")
