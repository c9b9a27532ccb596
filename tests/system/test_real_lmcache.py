"""A real LMCache server, under a real vLLM engine, with kvpool as its second tier."""

import subprocess
from types import SimpleNamespace

import pytest
from support.lmcache.server import LMCacheServer, kvpool_adapter
from support.pool import Cluster, run_kvpool, wait_until
from support.vllm.engine import Engine, story

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")

CHUNK_TOKENS = 128


def answer(llm, prompt):
    """Runs in the engine, and then empties its cache. Returns the answer and the tokens loaded."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    (output,) = llm.generate([prompt], sampling, use_tqdm=False)
    assert len(output.prompt_token_ids) // CHUNK_TOKENS == 3
    while not llm.reset_prefix_cache():  # LMCache frees the blocks at a step after its store.
        llm.llm_engine.step()
    return list(output.outputs[0].token_ids), output.num_cached_tokens


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    try:
        master = cluster.master()
        node = cluster.node(master, "256MB")
        # TCP, so that a frozen node stalls a load.
        settings = {"master": master.address, "lookup_timeout_s": 2, "shared_memory": False}
        adapter = kvpool_adapter(weights_id="smol-float32", **settings)
        with LMCacheServer(*adapter, "--chunk-size", CHUNK_TOKENS) as server:
            server.wait_until_up()
            with Engine(**server.engine_options()) as engine:
                yield SimpleNamespace(master=master, node=node, server=server, engine=engine)
    finally:
        cluster.close()


def ask(site, prompt):
    """Asks the engine when only the pool can hold any of the prompt."""
    site.server.clear_memory()
    return site.engine.run(answer, prompt)


def prefill(site, seed):
    """Returns a new prompt, whose three chunks are now in the pool, and its computed answer."""
    site.server.clear_memory()
    prompt, blocks = story(seed, 40), site.master.status()["blocks"]
    tokens, loaded = ask(site, prompt)
    assert loaded == 0
    wait_until(lambda: site.master.status()["blocks"] == blocks + 3)
    return prompt, tokens


def test_chunks_come_back_from_the_pool_after_lmcaches_memory_is_cleared(site):
    prompt, tokens = prefill(site, "cleared")
    other_prompt, other_tokens = prefill(site, "another")
    assert tokens != other_tokens  # So the answer depends on the first chunk.
    assert ask(site, prompt) == (tokens, 3 * CHUNK_TOKENS)
    assert ask(site, other_prompt) == (other_tokens, 3 * CHUNK_TOKENS)

    site.server.clear_memory()
    purge = run_kvpool("purge", "lmcache-0.5.7/smol-float32", "--master", site.master.address)
    assert purge.returncode == 0, purge.stderr
    assert ask(site, prompt) == (tokens, 0)  # So the hits came from the pool.


def test_damaged_chunks_are_recomputed_and_stored_again(site):
    prompt, tokens = prefill(site, "damaged")
    site.node.corrupt()
    assert ask(site, prompt) == (tokens, 0)
    assert ask(site, prompt) == (tokens, 3 * CHUNK_TOKENS)


@pytest.mark.parametrize("daemon", ["master", "node"])
def test_a_frozen_daemon_costs_a_recompute_until_it_thaws(site, daemon):
    prompt, tokens = prefill(site, f"frozen {daemon}")
    site.server.clear_memory()
    getattr(site, daemon).freeze()
    try:
        assert ask(site, prompt) == (tokens, 0)
    finally:
        getattr(site, daemon).thaw()
    wait_until(lambda: ask(site, prompt) == (tokens, 3 * CHUNK_TOKENS), 60)


def test_a_killed_pool_costs_a_recompute(site):
    prompt, tokens = prefill(site, "killed")
    for daemon in (site.node, site.master):
        daemon.kill()
        assert ask(site, prompt) == (tokens, 0)
    for daemon in (site.master, site.node):
        daemon.start()
    wait_until(lambda: ask(site, prompt) == (tokens, 3 * CHUNK_TOKENS), 60)


def test_the_server_does_not_start_without_a_name_for_the_weights():
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with LMCacheServer(*kvpool_adapter(), **options) as server:
        output, _ = server.process.communicate(timeout=200)
    assert server.process.returncode != 0
    assert "kvpool needs a weights_id" in output
