"""A request's `kvpool_policy`, its cache salt and its hints, on vLLM's real engine core."""

import json
import time
import uuid

import pytest
import torch
from safetensors.torch import save_file
from support.pool import wait_until
from support.vllm.sim import prompt
from support.vllm.sim_encoder import showing, with_encoder
from vllm.lora.request import LoRARequest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvpool_server.cli import main

SYSTEM = prompt(0, 64)
A, B = SYSTEM + prompt(1, 33), SYSTEM + prompt(2, 49)


def policy(**fields):
    return {"params": {"kvpool_policy": fields}}


@pytest.fixture
def command(pool, capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main([*arguments, "--master", pool.address]) == code
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


@pytest.fixture
def hits(engine):
    """How much of each prompt an engine that saves nothing loads."""

    def hits(*prompts, fields=None, **options):
        reader = engine("kv_consumer", enable_prefix_caching=bool(options), **options)
        return [(reader.forget(), reader.hit(tokens, **fields or {}))[1] for tokens in prompts]

    return hits


@pytest.mark.parametrize("by", ["--tag", "--request"])
@pytest.mark.parametrize("second_is", ["in the engine's cache", "loaded"])
def test_a_purge_spares_the_system_prompt_that_another_request_supplied(
    engine, command, hits, namespace, by, second_is
):
    sim, first, second = engine(), f"{namespace} a", f"{namespace} b"
    sim.run(A, request_id=first, **policy(tags=[first]))
    if second_is == "loaded":
        sim.forget()
    sim.run(B, request_id=second, **policy(tags=[second]))
    sim.await_master()
    result = command("purge", by, first, "--json")
    assert (result["blocks"], result["spared_blocks"], result["durable"]) == (2, 4, True)
    assert hits(A, B) == [64, 112]
    assert command("purge", by, second, "--json")["blocks"] == 7
    assert hits(A, B) == [0, 0]


@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_a_checkpoint_that_a_request_only_loaded_is_supplied_by_it(
    engine, command, hits, namespace, kind
):
    options, longer = {"layers": ["full", kind]}, SYSTEM + prompt(3, 200)
    engine(**options).run([*SYSTEM, 1], **policy(tags=[namespace]))
    second = engine(**options)
    assert second.hit(longer) == 64
    second.await_master()
    command("purge", "--tag", namespace)
    assert hits(A, **options) == [64]


@pytest.mark.parametrize("by", ["--cache-salt", "--request"])
def test_a_purge_removes_lora_blocks_and_encoder_outputs(engine, transfer, command, tmp_path, by):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({"weight": torch.ones(4)}, tmp_path / "adapter_model.safetensors")
    name, settings = uuid.uuid4().hex, transfer()["kv_connector_extra_config"]
    sim = engine(core_class=with_encoder(settings, "ec_both", 200))

    def blocks():
        rows = command("ls", "--json", "--rows", "1000")["tenants"]
        return sum(row["blocks"] for row in rows if row["tenant"] == settings["tenant_id"])

    lora = LoRARequest("adapter", 1, str(tmp_path))
    sim.run(A, request_id=name, cache_salt=name, lora_request=lora, **showing(("cat", 5, 30)))
    sim.await_master()
    wait_until(lambda: blocks() == 6 + 1)
    assert command("purge", by, name, "--json")["blocks"] == 7
    assert blocks() == 0

    sim.run(B, **policy(save=False), **showing(("dog", 5, 30)))
    time.sleep(0.2)
    assert blocks() == 0


def test_a_request_that_says_so_is_not_saved_but_may_load(engine, hits):
    engine().run([*SYSTEM, 1])
    report = engine().run(A, **policy(save=False))
    assert (report["loaded_tokens"], report["dumped_blocks"]) == (64, [])
    assert "policy_error" not in report and hits(A) == [64]


def test_a_bad_policy_keeps_its_request_out_of_the_pool_and_its_report_says_why(engine, hits):
    sim = engine()
    for given, words in [
        ([], "must be an object"),
        ({"ttl": 5}, "has no key 'ttl'"),
        ({"\ud800" * 999: 5}, "has no key"),
        ({"save": "no"}, "true or false"),
        ({"ttl_s": -1}, "366 days"),
        ({"ttl_s": [1]}, "number of seconds"),
        ({"tags": "x"}, "a list"),
        ({"tags": [None]}, "must be text"),
        ({"tags": ["\U0001f600" * 999]}, "128 bytes"),
    ]:
        assert words in sim.run(A, 3, params={"kvpool_policy": given})["policy_error"]
    assert hits(A) == [0]
    assert "policy_error" not in sim.run(A, **policy(ttl_s=None, tags=[]))
    assert hits(A) == [96]


def test_a_requests_blocks_expire(engine, hits):
    sim = engine()
    sim.run(B, **policy(ttl_s=600))
    sim.run(A, **policy(ttl_s=0.5))
    time.sleep(0.5)
    assert hits(A, B) == [64, 112]


def test_a_refused_retention_and_an_old_master_are_in_the_report(engine, cluster):
    pool = cluster.serve("16MB", "--retain-share", "0")
    sim = engine(extra={"master": pool.address})
    assert "6 blocks were not retained" in sim.run(A, **policy(retain_s=60))["policy_error"]

    client = sim.side._context.master._master
    exchange = client.exchange

    def as_an_old_master(requests, *rest):
        for request in requests:
            request.ClearField("policy")
        return exchange(requests, *rest)

    client.exchange = as_an_old_master
    report = sim.run(B, **policy(ttl_s=60))
    assert "too old" in report["policy_error"] and report["failed_blocks"] == 3  # A has 4.
    assert pool.status()["blocks"] == 6
    assert sim.run(B, cache_salt="a salt alone asks for nothing")["failed_blocks"] == 0


def test_hints_retain_and_release_a_prefix(engine, cluster):
    pool = cluster.serve("16MB")
    sim = engine(extra={"master": pool.address})

    def retained_after(tokens, kind, version="1.0", **payload):
        hints = KvHintsEnvelope("0.1", "message", [KvHintAction("0", kind, version, payload)])
        sim.run(tokens, kv_hints=hints)
        sim.await_master()
        return pool.status()["retained_bytes"]

    assert not retained_after(A, "cpu.retain", "2.0", lease_id="a")
    assert not retained_after(A, "cpu.retain", lease_id="a", ttl_s="60")
    assert not retained_after(A, "cpu.retain", lease_id=7)
    block_bytes = retained_after(A, "cpu.retain", lease_id="a", ttl_s=60) / 6
    assert retained_after(B, "cpu.retain", lease_id="b") == 9 * block_bytes > 0
    assert retained_after([1], "cpu.release", lease_id="a") == 7 * block_bytes
    assert retained_after([1], "cpu.release", lease_id="b") == 0
