"""The manual names every outcome and metric that exists, and no other."""

import re
from pathlib import Path

import pytest
from support.pool import run_kvpool

from kvpool_client import PutOutcome
from kvpool_client._config.sources import flag_of
from kvpool_client._settings import SCHEMA

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def test_the_flags_of_route():
    flags = set(re.findall(r"^  (--[a-z-]+)", run_kvpool("route", "--help").stdout, re.MULTILINE))
    flags -= {"--config", *map(flag_of, SCHEMA)} - {"--listen"}  # Those are in settings.md.
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", PAGES["routing.md"], re.MULTILINE))


def test_the_masters_metrics(pool):
    exported = set(re.findall(r"# TYPE (kvpool_(?!process)\w+)", pool.metrics_text()))
    assert exported == set(re.findall(r"`(kvpool_(?!process)\w+)`", PAGES["metrics.md"]))


def test_the_agents_outcomes():
    assert [
        name for name in PutOutcome.__members__ if f"| `{name}` |" not in PAGES["agent.md"]
    ] == []


def test_the_connectors_metrics():
    pytest.importorskip("vllm")
    from kvpool_client.vllm._stats import COUNTERS

    assert [name for name in COUNTERS if f"`{name}_total`" not in PAGES["metrics.md"]] == []


def test_links_lead_to_files():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        targets = re.findall(r"\]\((?!http)([^)#]+)", text)
        assert [target for target in targets if not (folder / target).exists()] == []
