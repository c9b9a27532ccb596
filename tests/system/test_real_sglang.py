"""Real SGLang servers, with real weights, share a pool through the flags that it prints.

A server takes half a minute to start, so the tests share them, and run in this order.
"""

import contextlib
import json
import shutil
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.pool import Cluster, run_kvpool, wait_until

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
pytest.importorskip("huggingface_hub")

from safetensors.torch import load_file, save_file
from support.model import real_model
from support.sglang.server import ALTER_KV_IF, PAGE, Server, kvpool_flags
from support.vllm.engine import story

PROMPT, ALTERED_PROMPT, OTHER_PROMPTS = story(1, 40), story(2, 40), [story(3, 30), story(4, 30)]
# On a busy host, a lookup that is late must not pass for a miss.
PATIENT = {"lookup_timeout_s": 2, "timeout_s": 4}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A pool that engine A has filled before it exited, and engine B, which has run nothing."""
    folder = tmp_path_factory.mktemp("sglang")
    model = shutil.copytree(real_model(), folder / "model")
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(folder / "sockets")))
        master = cluster.master()
        node = cluster.node(master, "1GB")

        def start(name, *flags, model=model, env=None, **settings):
            flags = [*kvpool_flags(master, **PATIENT, **settings), *flags]
            flags += ["--served-model-name", name]
            return stack.enter_context(Server(model, flags, folder / f"{name}.log", env))

        # B reads by TCP, because a frozen node would not stop a read from shared memory.
        b = start("b", shared_memory=False)
        with start("a", env={ALTER_KV_IF: str(folder / "alter")}).wait_until_ready() as a:
            answers = {prompt: a.generate(prompt) for prompt in (PROMPT, *OTHER_PROMPTS)}
            a.flush()
            (folder / "alter").touch()
            answers[ALTERED_PROMPT] = a.generate(ALTERED_PROMPT)
            a.flush()
        assert {answer.loaded_tokens for answer in answers.values()} == {0}
        b.wait_until_ready()

        # These two load while the first tests run.
        weights = load_file(model / "model.safetensors")
        weights["model.layers.3.self_attn.v_proj.weight"] *= -1
        (model / "model.safetensors").unlink()
        save_file(weights, model / "model.safetensors", {"format": "pt"})
        retrained = start("retrained")
        windowed = start("windowed", model=write_windowed_model(folder / "windowed"))
        yield SimpleNamespace(**locals())


def write_windowed_model(folder):
    """A small Gemma 3 with random weights. Two of its three layers have a sliding window."""
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    torch.manual_seed(0)
    sizes = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    config = Gemma3TextConfig(
        **sizes,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        sliding_window=64,
        initializer_range=0.2,
    )
    Gemma3ForCausalLM(config).save_pretrained(folder)
    for file in real_model().glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def from_the_pool(server, prompt, **more):
    """Generates with nothing in the engine's own caches."""
    server.flush()
    return server.generate(prompt, **more)


def is_hit(answer):
    return answer.loaded_tokens >= 0.9 * answer.prompt_tokens


def is_same(answer, expected):
    is_close = answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    return answer.tokens == expected.tokens and is_close


def explain(site, request_id, *flags):
    def finished():
        result = run_kvpool("explain", request_id, "--master", site.master.address, *flags)
        return "decode" in result.stdout and result.stdout

    return wait_until(finished)


def hint(kind, **payload):
    action = {"action_id": "1", "action_type": kind, "action_version": "1.0", "payload": payload}
    return {"kv_hints": {"protocol_version": "0.1", "message_id": "1", "actions": [action]}}


def test_an_engine_loads_what_another_left_and_gives_the_same_output(site):
    assert site.a.process.poll() is not None
    answer = site.b.generate(PROMPT)
    print(f"B loaded {answer.loaded_tokens} of {answer.prompt_tokens} tokens")
    assert is_hit(answer) and is_same(answer, site.answers[PROMPT])


def test_altered_kv_changes_the_output(site):
    """The control: engine A computed this prompt correctly, but saved other values."""
    answer = site.b.generate(ALTERED_PROMPT)
    assert is_hit(answer) and answer.tokens != site.answers[ALTERED_PROMPT].tokens


def test_the_hit_rate_is_counted_by_model(site):
    def row():
        (found,) = site.master.status()["prompts"]["models"]
        return found["tokens"] == prompt_tokens and found

    twice = [site.answers[prompt].prompt_tokens for prompt in (PROMPT, ALTERED_PROMPT)]
    prompt_tokens = sum(answer.prompt_tokens for answer in site.answers.values()) + sum(twice)
    counted = wait_until(row)
    assert counted["model"] in ("a", "b")  # They share a namespace, which has the first's name.
    assert counted["supplied_tokens"] == sum((tokens - 1) // PAGE * PAGE for tokens in twice)
    assert counted["saved_seconds"] > 0


def test_explain_accounts_for_a_requests_tokens_and_time(site):
    answer = from_the_pool(site.b, PROMPT + story(5, 10))
    document = json.loads(explain(site, answer.id, "--json"))
    (sequence,), (timeline,) = document["sequences"], document["timelines"]
    assert sequence["prompt_tokens"] == answer.prompt_tokens
    assert sequence["hit_tokens"] == sequence["loaded_tokens"] == answer.loaded_tokens > 0
    missed_tokens = (answer.prompt_tokens - 1) // PAGE * PAGE - answer.loaded_tokens
    assert [(x["reason"], x["tokens"]) for x in sequence["misses"]] == [
        ("never_stored", missed_tokens)
    ]
    spans = {span["name"]: span for span in timeline["spans"]}
    assert [*spans] == ["queue", "lookup", "load", "prefill", "decode"]
    (transfer,) = spans["load"]["transfers"]
    assert (transfer["node"], transfer["path"]) == (site.node.name, "tcp")
    assert transfer["moved_bytes"] >= answer.loaded_tokens * 2 * 30 * 3 * 64 * 4
    print(explain(site, answer.id))

    purge = run_kvpool("purge", "--request", answer.id, "--master", site.master.address)
    assert purge.returncode and "ran on SGLang" in purge.stdout + purge.stderr


def test_explain_tells_the_engines_own_pages_from_loaded_ones(site):
    longer = story(7, 70)
    site.b.generate(longer, new_tokens=1)
    start = from_the_pool(site.b, longer[: len(longer) // 2], new_tokens=2)
    answer = site.b.generate(longer, new_tokens=2)
    (sequence,) = json.loads(explain(site, answer.id, "--json"))["sequences"]
    assert start.loaded_tokens <= sequence["held_tokens"] <= start.prompt_tokens + 1
    assert sequence["loaded_tokens"] == answer.loaded_tokens > 0
    assert sequence["held_tokens"] + answer.loaded_tokens >= answer.prompt_tokens - PAGE
    assert (sequence["skipped_tokens"], sequence["misses"]) == (0, [])


def test_a_hint_retains_a_requests_blocks_until_another_releases_them(site):
    def retained_pages():
        return site.master.status()["retained_bytes"] // (PAGE * 2 * 30 * 3 * 64 * 4)

    # Some of its blocks are loaded, some are saved by its prefill, and some after it has ended.
    retain = hint("cpu.retain", lease_id="chat", ttl_s=600)
    answer = from_the_pool(site.b, PROMPT + story(6, 5), new_tokens=PAGE + 1, **retain)
    wait_until(lambda: retained_pages() == (answer.prompt_tokens + PAGE) // PAGE)
    site.b.generate("Hello", new_tokens=1, **hint("cpu.release", lease_id="chat"))
    wait_until(lambda: retained_pages() == 0)


def test_other_weights_at_the_same_path_share_nothing(site):
    answer = site.retrained.wait_until_ready().generate(PROMPT)
    assert answer.loaded_tokens == 0 and not is_same(answer, site.answers[PROMPT])
    assert "stored in another namespace" in (text := explain(site, answer.id))
    assert "weights is" in text
    again = from_the_pool(site.retrained, PROMPT)
    assert is_hit(again) and is_same(again, answer)
    site.retrained.kill()


def test_a_model_with_sliding_windows_loads_both_of_its_pools(site):
    server = site.windowed.wait_until_ready()
    computed = server.generate(PROMPT + " some")
    loaded = from_the_pool(server, PROMPT + " some")
    assert computed.loaded_tokens == 0 and is_hit(loaded) and is_same(loaded, computed)
    groups = {row["fields"]["cache_group"] for row in site.master.status()["namespaces"]}
    assert groups == {"kv.0 full", "swa.0 window"}

    def retained_bytes():
        return site.master.status()["retained_bytes"]

    from_the_pool(server, PROMPT + " some", **hint("cpu.retain", lease_id="chat"))
    layer_bytes = 2 * 2 * 32 * 4  # Of one token.
    wait_until(lambda: retained_bytes() >= (loaded.loaded_tokens + 2 * 64) * layer_bytes)
    server.generate("Hello", new_tokens=1, **hint("cpu.release", lease_id="chat"))
    wait_until(lambda: retained_bytes() == 0)
    server.kill()


@pytest.mark.parametrize("fault", ["freeze", "kill"])
@pytest.mark.parametrize("victim", ["master", "node"])
def test_a_fault_in_the_middle_of_a_run_costs_only_a_recompute(site, victim, fault):
    daemon, b = getattr(site, victim), site.b
    wait_until(lambda: all(is_hit(from_the_pool(b, x)) for x in (PROMPT, *OTHER_PROMPTS)), 60)
    b.flush()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(b.generate, PROMPT)
        time.sleep(0.02)  # So that the fault often falls inside that request's load.
        getattr(daemon, fault)()
        try:
            later = [*threads.map(b.generate, OTHER_PROMPTS)]
            answers = [running.result(), *later]
            b.flush()  # No save may hang either.
        finally:
            daemon.thaw() if fault == "freeze" else daemon.start()
    assert [answer.loaded_tokens for answer in later] == [0, 0]
    for prompt, answer in zip((PROMPT, *OTHER_PROMPTS), answers, strict=True):
        assert is_same(answer, site.answers[prompt])

    def hit():
        answer = from_the_pool(b, PROMPT)
        assert is_same(answer, site.answers[PROMPT])
        return is_hit(answer)

    wait_until(hit, 60)


def test_clearing_the_backend_is_refused_and_removes_nothing(site):
    with contextlib.suppress(urllib.error.HTTPError):
        site.b.post("/hicache/storage-backend/clear")
    assert "use 'kvpool purge'" in site.b.log()
    assert is_hit(from_the_pool(site.b, PROMPT))


def test_a_weight_update_moves_the_engine_to_a_new_namespace(site):
    assert is_hit(from_the_pool(site.b, PROMPT))
    site.b.flush()
    site.b.post("/update_weights_from_disk", model_path=str(site.model))
    answer = site.b.generate(PROMPT)
    assert answer.loaded_tokens == 0 and not is_same(answer, site.answers[PROMPT])
    again = from_the_pool(site.b, PROMPT)
    assert is_hit(again) and is_same(again, answer)
    assert "is private to this engine, since the weights changed" in site.b.log()

    site.b.post("/update_weight_version", new_version="step-2")
    wait_until(lambda: "version step-2" in site.b.log())


def test_no_engine_logged_a_failure_of_kvpools(site):
    for server in (site.a, site.b, site.retrained, site.windowed):
        assert "kvpool_client/" not in server.log()
