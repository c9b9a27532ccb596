"""Tests real vLLM with real weights, on the CPU. Answers must equal those without a pool."""

import contextlib
import os
import signal
from collections import Counter

import pytest
from support.pool import run_kvpool, wait_until
from support.vllm.engine import (
    BLOCK,
    MODEL,
    Engine,
    generate,
    story,
    together,
    tokens,
    transfer_config,
)
from support.vllm.server import Server

from kvpool_client import Agent

pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.alone]

LONG = story("long", 200)
SHORT = [story(number, 12 + number) for number in range(5)]
ANSWER_TOKENS = 60


@pytest.fixture(scope="module")
def expected():
    """The answers of an engine that has no connector."""
    with Engine() as engine:
        return {
            "long": engine.generate([LONG])[0],
            "short": tokens(engine.generate(SHORT, max_tokens=ANSWER_TOKENS)),
        }


def alter_what_is_saved(llm):
    """Makes every later save wrong, by swapping two blocks' KV just before they are put."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    side = get_kv_transfer_group()._worker
    start = side._jobs._start_transfer

    def altered(group_transfer, is_save):
        if is_save and len(ids := group_transfer.block_ids) > 1:
            for view in side._cache_of(group_transfer.group, True).views:
                view.owner[ids[:2]] = view.owner[[ids[1], ids[0]]] * 2
        return start(group_transfer, is_save)

    side._jobs._start_transfer = altered


def test_one_engine_prefills_and_exits_and_another_reuses_its_work(cluster, request):
    pool = cluster.serve("512MB")
    with contextlib.ExitStack() as stack:
        # The first engine has nothing in common with the tests' processes. While its own processes
        # import vLLM, one after another, the expected answers are computed on the other core.
        a = stack.push(Server(transfer_config(pool), afresh=True))
        expected = request.getfixturevalue("expected")
        long = expected["long"]
        blocks = (len(long["prompt"]) + 11) // BLOCK
        assert len(long["prompt"]) >= 2000
        a.wait_until_up()
        proxy = stack.enter_context(Agent(pool.address))
        response = a.complete(LONG, max_tokens=12, ignore_eos=True)
        assert response["choices"][0]["token_ids"] == long["tokens"]
        inline_report = response["kv_transfer_params"]["kvpool"]
        assert len(inline_report["dumped_blocks"]) + inline_report["pending_blocks"] == blocks
        report = proxy.dump_report(response["id"], wait_s=30)
        assert (len(report["dumped_blocks"]), report["failed_blocks"]) == (blocks, 0)
        wait_until(lambda: a.metric("vllm:kvpool_dumped_blocks_total") == blocks)

        # vLLM leaves the field out after a stop string, and the master still has the report.
        stopped = a.complete(SHORT[1:3], max_tokens=50, stop=".", n=2, temperature=1, seed=1)
        report = proxy.dump_report(stopped["id"], wait_s=30)
        assert report["finished"] and len(report["dumped_blocks"]) >= 8
        explained = run_kvpool("explain", response["id"], "--master", pool.address).stdout
        assert f" of {MODEL}" in explained and "missed: never stored" in explained
        explained = run_kvpool("explain", stopped["id"], "--master", pool.address).stdout
        assert explained.count("admitted") == 4

    with Engine(kv_transfer_config=transfer_config(pool)) as b:
        reused = b.generate([LONG])[0]
        assert reused["tokens"] == long["tokens"]
        assert reused["loaded_tokens"] >= 0.9 * len(long["prompt"])

        b.run(alter_what_is_saved)
        b.generate(SHORT[:1], max_tokens=1)
        b.forget()
        control = b.generate(SHORT[:1], max_tokens=ANSWER_TOKENS)[0]
        assert control["loaded_tokens"] and control["tokens"] != expected["short"][0]


def count_on_gpu(llm):
    """Returns what the stand-in driver has done in this engine's process."""
    from support.cuda_stand_in.gpu import driver

    names = ("cuLaunchKernel", "to_host_bytes", "to_device_bytes")
    return Counter({name: driver().count(name) for name in names})


def test_one_engine_prefills_and_another_loads_with_both_caches_on_the_native_path(
    cluster, expected
):
    pool = cluster.serve("64MB")
    # A hand-over, so that the stand-in's slow kernel is never a reason to skip the work.
    hand_over = {"extra_args": {"kv_transfer_params": {"kvpool": {}}}}
    config = transfer_config(pool, lookup_timeout_s=30, timeout_s=30)
    block_bytes = BLOCK * 30 * 3 * 2 * 64 * 4  # Layers, heads, K and V, channels, float32.

    def answer(engine):
        after_self_test = engine.run(count_on_gpu)
        result = engine.generate(SHORT[-1:], **hand_over)[0]
        assert result["tokens"] == expected["short"][-1][:12]
        return result, engine.run(count_on_gpu) - after_self_test

    def reported():
        rows = pool.status()["transfers"]
        return {row["direction"]: (row["moved_bytes"], row["portable_bytes"]) for row in rows}

    with together(*(Engine(kv_transfer_config=config, on_gpu=True) for _ in "ab")) as (a, b):
        prefilled, on_a = answer(a)
        reused, on_b = answer(b)
        loaded_blocks = (len(reused["prompt"]) - 1) // BLOCK
        assert loaded_blocks >= 4
        assert (prefilled["loaded_tokens"], reused["loaded_tokens"]) == (0, loaded_blocks * BLOCK)
        assert on_a["cuLaunchKernel"] and on_a["to_host_bytes"] >= loaded_blocks * block_bytes
        assert on_b["cuLaunchKernel"] and on_b["to_device_bytes"] >= loaded_blocks * block_bytes
        saved_blocks = (len(reused["prompt"]) + 11) // BLOCK
        moved = {"put": (saved_blocks * block_bytes, 0), "get": (loaded_blocks * block_bytes, 0)}
        wait_until(lambda: reported() == moved)


def count_preemptions(llm, prompts):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    preempt, victims = scheduler._preempt_request, []
    scheduler._preempt_request = lambda *args, **kwargs: victims.append(preempt(*args, **kwargs))
    return generate(llm, prompts, ANSWER_TOKENS), len(victims)


def test_preempted_chunked_prefill_inside_multiconnector_changes_no_answer(cluster, expected):
    other = {
        "kv_connector": "Bystander",
        "kv_connector_module_path": "support.vllm.bystander",
        "kv_role": "kv_both",
    }
    nested = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "connectors": [other, transfer_config(cluster.serve("256MB"))]
        },
    }
    small_cache = {
        "num_gpu_blocks_override": 20,
        "max_model_len": 512,
        "max_num_batched_tokens": 80,
    }
    with Engine(
        kv_transfer_config=nested,
        enable_prefix_caching=False,
        disable_log_stats=False,
        **small_cache,
    ) as engine:
        for _ in ("cold", "from the pool"):
            results, preemptions = engine.run(count_preemptions, SHORT)
            assert tokens(results) == expected["short"]
            assert preemptions and any(result["loaded_tokens"] for result in results)
            engine.forget()
        assert all(result["loaded_tokens"] for result in results)


def signal_at_first_load(llm, pid, number):
    """Sends a signal to a daemon just as this engine's next load starts its transfer."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    transfers = get_kv_transfer_group()._worker._transfers

    def start(request, reply, blocks):
        if request.HasField("locate"):
            del transfers.start
            os.kill(pid, number)
        return type(transfers).start(transfers, request, reply, blocks)

    transfers.start = start


def test_one_customer_is_deleted_by_its_salt_and_the_other_still_hits(cluster, tmp_path, expected):
    disk = (
        "--disk",
        tmp_path / "disk",
        "--disk-size",
        "256MB",
        "--segment-dir",
        tmp_path / "memory",
    )
    pool = cluster.serve("128MB", *disk)

    def ask(salt, number):
        engine.forget()
        (result,) = engine.generate([{"prompt": SHORT[number], "cache_salt": salt}])
        assert result["tokens"] == expected["short"][number][:12]
        return result["loaded_tokens"]

    def files_with(marker):
        return [path.name for path in tmp_path.glob("*/*.blocks") if marker in path.read_bytes()]

    with Engine(kv_transfer_config=transfer_config(pool)) as engine:
        assert ask("customer a", 0) == 0
        blocks = wait_until(lambda: pool.status()["blocks"])
        wait_until(lambda: pool.status()["disk_blocks"] >= blocks)
        with (tmp_path / "memory/segment-0.blocks").open("rb") as file:
            marker = file.read(pool.status()["used_bytes"] // blocks)[-20_000:][
                :64
            ]  # Some of its KV.
        assert len(set(marker)) > 16 and len(files_with(marker)) == 2
        assert ask("customer b", 1) == 0
        wait_until(lambda: ask("customer a", 0) and ask("customer b", 1))

        ran = run_kvpool("purge", "--cache-salt", "customer a", "--wipe", "--master", pool.address)
        assert ran.returncode == 0 and files_with(marker) == []
        pool.kill()
        pool.start()
        wait_until(lambda: ask("customer b", 1))
        assert ask("customer a", 0) == 0


def test_a_master_or_node_killed_or_frozen_mid_run_changes_no_answer(cluster, expected):
    master = cluster.master()
    node = cluster.node(master, "256MB")
    config = transfer_config(master, shared_memory=False, timeout_s=1, lookup_timeout_s=0.5)

    def is_caching():
        engine.forget()
        return engine.generate(SHORT[:1], max_tokens=1)[0]["loaded_tokens"]

    with Engine(kv_transfer_config=config, max_num_seqs=2) as engine:
        for victim in (node, master):
            for number in (signal.SIGSTOP, signal.SIGKILL):
                wait_until(is_caching, 60)
                engine.forget()
                engine.run(signal_at_first_load, victim.process.pid, number)
                results = engine.generate(SHORT[:3], max_tokens=20)
                assert tokens(results) == [answer[:20] for answer in expected["short"][:3]]
                assert any(result["failed_blocks"] for result in results)
                if number == signal.SIGSTOP:
                    victim.thaw()
                else:
                    victim.kill()
                    victim.start()
        wait_until(is_caching, 60)


def test_engines_with_tp_1_and_tp_2_load_each_others_blocks(cluster):
    model = {"model": "distilbert/distilgpt2", "max_model_len": 1024}
    config = transfer_config(cluster.serve("256MB"))
    with together(
        Engine(**model),
        Engine(kv_transfer_config=config, tensor_parallel_size=2, in_process=False, **model),
        Engine(kv_transfer_config=config, **model),
    ) as (plain, wide, narrow):
        answers = tokens(plain.generate(SHORT[:2]))
        for prompt, answer, engines in zip(
            SHORT, answers, [(wide, narrow), (narrow, wide)], strict=False
        ):
            first, second = (engine.generate([prompt])[0] for engine in engines)
            assert first["tokens"] == second["tokens"] == answer
            assert second["loaded_tokens"] == (len(second["prompt"]) - 1) // BLOCK * BLOCK > 0


def count_cache_groups(llm):
    return len(llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups)


def test_a_model_with_sliding_window_layers_loads_and_answers_the_same(cluster):
    layers = ["full_attention", "sliding_attention"] * 15
    model = {"hf_overrides": {"layer_types": layers, "sliding_window": 96}}
    prompts = [story("hybrid", 40), story("hybrid", 25)]
    config = transfer_config(cluster.serve("256MB"))
    with together(Engine(**model), Engine(kv_transfer_config=config, **model)) as (plain, engine):
        answers = tokens(plain.generate(prompts))
        assert engine.run(count_cache_groups) == 2
        # The second prompt branches from the first, and its first run saves that junction.
        assert [engine.generate([prompt])[0]["tokens"] for prompt in prompts] == answers
        for prompt, answer in zip(prompts, answers, strict=True):
            engine.forget()
            result = engine.generate([prompt])[0]
            assert result["tokens"] == answer
            assert result["loaded_tokens"] > 0.75 * len(result["prompt"])


def train(model):
    model.model.layers[3].input_layernorm.weight.data.mul_(-8)


def update(llm, version):
    llm.apply_model(train)
    llm.llm_engine.set_weight_version(version)
    llm.reset_prefix_cache()


def sleep_and_wake(llm):
    llm.sleep()
    llm.wake_up()


def test_engines_share_blocks_only_while_their_weights_match(cluster, expected):
    config, old = transfer_config(cluster.serve("256MB")), expected["short"][0][:12]

    def answer(engine):
        engine.forget()
        result = engine.generate(SHORT[:1])[0]
        return result["tokens"], bool(result["loaded_tokens"])

    with together(
        Engine(kv_transfer_config=config, in_process=False), Engine(kv_transfer_config=config)
    ) as (first, second):
        assert answer(first) == (old, False)
        first.run(sleep_and_wake)
        assert answer(first) == (old, True)

        first.run(update, "step 1")
        new, is_loaded = answer(first)
        assert new != old and not is_loaded
        assert answer(second) == (old, True)
        second.run(update, "step 1")
        assert answer(second) == (new, True)
