"""The manual's commands parse, its links lead somewhere, and its names are the product's."""

import re
import shlex
from pathlib import Path

import pytest
from support.pool import run_kvpool

from kvpool_client import PutOutcome
from kvpool_client._common.config.settings import SCHEMA
from kvpool_client._common.config.sources import flag_of
from kvpool_server import cli

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
CODE_BLOCK = re.compile(r"^ *```\w*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def command_lines():
    """At the start of a line, after a prompt or variables, or at the end of an `exec`."""
    start = r"^ *(?:\$ )?(?:\w+=\S+ )*(?:(?:docker|kubectl) .*exec .* )?"
    command = r"(?:kvpool|scripts/run(?! (?:test|lint|chaos|gpu))) +([a-z-].*)"
    for name, text in PAGES.items():
        for block in CODE_BLOCK.findall(text):
            for line in re.findall(start + command, block.replace("\\\n", ""), re.MULTILINE):
                yield name, shlex.split(line, comments=True)


def test_the_commands_parse(monkeypatch, capsys):
    class Parsed(Exception):
        pass

    def stop(_options):
        raise Parsed

    monkeypatch.setattr(cli, "_read_settings", stop)
    lines, refused = list(command_lines()), []
    for name, arguments in lines:
        with pytest.raises((Parsed, SystemExit)) as raised:
            cli.main(arguments)
        if raised.type is SystemExit and raised.value.code:
            refused.append((name, arguments, capsys.readouterr().err.splitlines()[-1]))
    assert refused == []
    assert len(lines) > 30


def test_the_flags_of_route():
    flags = set(re.findall(r"^  (--[a-z-]+)", run_kvpool("route", "--help").stdout, re.MULTILINE))
    flags -= {"--config", *map(flag_of, SCHEMA)} - {"--listen"}  # Those are in settings.md.
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", PAGES["routing.md"], re.MULTILINE))


def test_the_masters_metrics(pool):
    exported = set(re.findall(r"# TYPE (kvpool_(?!process)\w+)", pool.metrics_text()))
    assert exported == set(re.findall(r"`(kvpool_(?!process)\w+)`", PAGES["metrics.md"]))


def test_every_metric_that_a_page_names_exists(pool):
    exported = set(re.findall(r"# TYPE (\w+)", pool.metrics_text()))
    others = {"kvpool_client", "kvpool_server", "kvpool_recompute", "kvpool_policy"}
    for name, text in PAGES.items():
        named = set(re.findall(r"(?<![\w:/])kvpool_\w+", text)) - others
        families = {re.sub(r"(?<=_seconds)_(bucket|count|sum)$", "", metric) for metric in named}
        assert families - exported == set(), name


def test_the_agents_outcomes():
    assert [
        name for name in PutOutcome.__members__ if f"| `{name}` |" not in PAGES["agent.md"]
    ] == []


@pytest.mark.slow
def test_the_connectors_metrics():
    pytest.importorskip("vllm")
    from kvpool_client.vllm._stats import COUNTERS, PENDING

    exported = {PENDING, *(f"{name}_total" for name in COUNTERS)}
    table = PAGES["metrics.md"].partition("## Engines")[2].partition("|---|")[2]
    assert exported == set(re.findall(r"`(\w+)`", table))
    for name, text in PAGES.items():
        named = re.findall(r"vllm:kvpool_(\w+)|`(?!kvpool_)(\w+_total)`", text)
        assert {"".join(groups) for groups in named} - exported == set(), name


def test_links_lead_to_files():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        targets = re.findall(r"\]\((?!http)([^)#]+)", text)
        assert [target for target in targets if not (folder / target).exists()] == []


def test_links_lead_to_headings():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = [
        f"{name}: {page}#{anchor}"
        for name, text in PAGES.items()
        for page, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", text)
        if anchor not in anchors(PAGES[Path(page).name or name])
    ]
    assert broken == []


def source_named(path):
    package = "kvpool_server" if path.startswith(("master/", "node/", "pages")) else "kvpool_client"
    return (ROOT / package / path).read_text()


def test_the_files_and_functions_in_the_diagrams_exist():
    named = re.findall(r"[`>]([\w/]+\.(?:py|h))(?:` `(\w+)`)?", PAGES["internals.md"])
    assert len(named) > 80
    for path, name in named:
        source = source_named(path)
        assert not name or re.search(rf"(def |class |^ +[\w:<> ]+ ){name}\b", source, re.M), name


def test_the_map_of_threads_has_every_thread():
    rows = PAGES["internals.md"].partition("## Threads")[2]
    listed = {
        name
        for cell in re.findall(r"^\| (`.*?) \|", rows, re.M)
        for name in re.findall(r"`(.*?)`", cell)
    }
    start = r'(?:Thread\(.*?name=|DaemonThreads\(|PoolExecutor\(\w+, |pthread_self\(\), )"([\w-]+)"'
    sources = [*ROOT.glob("kvpool_*/**/*.py"), *ROOT.glob("kvpool_*/**/*.h")]
    started = {
        name for path in sources for name in re.findall(start, path.read_text().replace("(\n", "("))
    }
    assert listed == started
