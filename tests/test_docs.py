"""The manual names every flag, setting and metric that exists, and no other."""

import dataclasses
import re
from pathlib import Path

import pytest
from support.pool import run_kvpool

from kvpool_client import PutOutcome
from kvpool_client._settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def test_the_flags_of_serve_and_node():
    text = "".join(run_kvpool(command, "--help").stdout for command in ("serve", "node"))
    flags = set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", PAGES["running.md"], re.MULTILINE))


def test_the_flags_of_route():
    flags = set(re.findall(r"^  (--[a-z-]+)", run_kvpool("route", "--help").stdout, re.MULTILINE))
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", PAGES["routing.md"], re.MULTILINE))


def test_the_masters_metrics(pool):
    exported = set(re.findall(r"# TYPE (kvpool_(?!process)\w+)", pool.metrics_text()))
    assert exported == set(re.findall(r"`(kvpool_\w+)`", PAGES["running.md"]))


def test_the_agents_settings_and_outcomes():
    names = [field.name for field in dataclasses.fields(Settings)] + [*PutOutcome.__members__]
    assert [name for name in names if f"| `{name}` |" not in PAGES["agent.md"]] == []


def test_the_connectors_settings_and_metrics():
    pytest.importorskip("vllm")
    from kvpool_client.vllm._options import Options
    from kvpool_client.vllm._stats import COUNTERS

    names = [field.name for field in dataclasses.fields(Options)][2:]
    names += [f"{name}_total" for name in COUNTERS]
    assert [name for name in names if f"`{name}`" not in PAGES["vllm.md"]] == []


def test_links_lead_to_files():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        targets = re.findall(r"\]\((?!http)([^)#]+)", text)
        assert [target for target in targets if not (folder / target).exists()] == []
