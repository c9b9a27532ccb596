"""Tests the alerts and the dashboard against a real Prometheus."""

import contextlib
import http.client
import itertools
import json
import math
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import prometheus_client
import pytest
from support.pool import free_port, wait_until
from support.sandbox import need, output

from kvpool_client import Agent

yaml = pytest.importorskip("yaml")
pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS, CASES = DEPLOY / "helm/monitoring/alerts.yaml", Path(__file__).with_name("alert-cases.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "helm/monitoring/dashboard.json").read_text())["panels"]


def test_the_alerts_pass_their_cases_and_each_fires_in_one():
    need("promtool")
    output("promtool", "test", "rules", CASES)
    tests = yaml.safe_load(CASES.read_text())["tests"]
    fired = {c["alertname"] for test in tests for c in test["alert_rule_test"] if "exp_alerts" in c}
    assert fired == {rule["alert"] for rule in RULES}


def test_the_manual_lists_the_alerts():
    text = (DEPLOY.parent / "docs/deployment.md").read_text()
    assert set(re.findall(r"^\| `(KVPool\w+)`", text, re.MULTILINE)) == {r["alert"] for r in RULES}


def test_the_dashboard_asks_its_questions_in_order():
    rows = [panel["title"] for panel in PANELS if panel["type"] == "row"]
    assert rows == ["Is it up?", "Is it helping?", "Is it big enough?", "What is slow?"]


def test_the_dashboard_leads_with_the_figure_that_the_alert_watches():
    top = [panel for panel in PANELS if panel["gridPos"]["y"] == 0]
    assert [p["title"] for p in top] == ["Hit rate", "Prefill saved", "Best possible hit rate"]
    [alert] = [rule["expr"] for rule in RULES if rule["alert"] == "KVPoolHitRateFell"]
    for query in (top[0]["targets"][0]["expr"], alert):
        names = set(re.findall(r"kvpool_\w+", query))
        assert names == {"kvpool_prompt_supplied_tokens_total", "kvpool_prompt_tokens_total"}


@contextlib.contextmanager
def prometheus(folder, **targets):
    """Runs Prometheus, and yields a function that calls its API.

    It has the compose file's configuration, except for shorter intervals and other ports.
    """
    config = yaml.safe_load((DEPLOY / "compose/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    for job in config["scrape_configs"]:
        job["static_configs"] = [{"targets": [targets[job["job_name"]]]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(ALERTS, folder)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]

    def get(path, **query):
        with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
            connection.request("GET", f"{path}?{urllib.parse.urlencode(query)}")
            answer = connection.getresponse()
            return answer.status, answer.read()

    def is_ready():
        with contextlib.suppress(ConnectionError):
            return get("/-/ready")[0] == 200

    def ask(path, **query):
        wait_until(is_ready)
        status, body = get(f"/api/v1/{path}", **query)
        assert status == 200, (query, body)
        return json.loads(body)["data"]

    process = subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address={address}"], cwd=folder
    )
    try:
        yield ask
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def engine(cluster, tmp_path):
    """A pool with a disk, and vLLM's engine core with its own metrics, over simulated ranks."""
    need("prometheus")
    pytest.importorskip("vllm")
    from support.vllm.sim import Sim
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    pool = cluster.serve("2MB", "--disk", tmp_path / "disk", "--disk-size", "8MB")
    settings = {"master": pool.address, "lookup_timeout_s": 5, "timeout_s": 10}
    transfer = {"kv_connector": "KVPoolConnector", "kv_role": "kv_both"}
    sim = Sim(tmp_path / "model", transfer | {"kv_connector_extra_config": settings})
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    yield pool, sim, PrometheusStatLogger(sim.config), f"127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()
    sim.close()


def test_every_query_has_data_from_a_loaded_pool(engine, tmp_path):
    from support.vllm.sim import prompt

    pool, sim, logger, engine_address = engine
    seeds = itertools.count()

    def load():
        tokens = prompt(next(seeds), 200)
        for _ in range(2):
            sim.run(tokens)
            sim.forget()
        logger.kv_connector_prom.observe(dict(sim.stats))
        sim.stats.clear()
        agent.put([f"filler {next(seeds)}"], [bytes(100_000)])

    def lacks_data(query):
        query = query.replace("$job", "kvpool").replace("$__rate_interval", "1m")
        query = query.replace("$__range", "1m")
        rows = ask("query", query=query.removesuffix(" or vector(0)"))["result"]
        return not any(math.isfinite(float(row["value"][1])) for row in rows)

    queries = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
    # An alert that is silent for a misspelt name or label would pass its made-up cases.
    selector = r"(?:vllm:)?kvpool_\w+(?:\{.*?\})?"
    queries += [found for rule in RULES for found in re.findall(selector, rule["expr"])]
    queries.append("vllm:kvpool_loaded_tokens_total > 0")
    targets = {"kvpool": pool.metrics_url.split("/")[2], "vllm": engine_address}
    with prometheus(tmp_path, **targets) as ask, Agent(pool.address, "filler", 10) as agent:

        def all_have_data():
            load()
            queries[:] = filter(lacks_data, queries)
            return not queries

        with contextlib.suppress(AssertionError):
            wait_until(all_have_data, 120)
        assert queries == []
        [group] = ask("rules")["groups"]
        assert [rule["name"] for rule in group["rules"] if rule["health"] == "err"] == []
