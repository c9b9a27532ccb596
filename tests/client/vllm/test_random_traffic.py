"""Two starved engines share a small pool, under aborts, held-back copies and damaged bytes."""

import random

import pytest
from support.pool import Cluster
from support.vllm.sim import Gate, prompt

pytestmark = pytest.mark.slow

MODELS = [["full"] * 2, ["full", "window"], ["full", "mamba"], ["mla"] * 2]


@pytest.fixture(scope="module")
def small_pool(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    yield cluster.serve("1MB")
    cluster.close()


@pytest.mark.usefixtures("shipped_limits")
@pytest.mark.parametrize("seed", range(12))
def test_answers_are_right_and_nothing_leaks(engine, small_pool, seed):
    run_random_traffic(engine, small_pool, seed)


@pytest.mark.usefixtures("shipped_limits")
@pytest.mark.parametrize("seed", range(12, 16))  # Each model, and each way to schedule.
def test_the_same_holds_on_the_native_path(engine, gpu, small_pool, seed):
    self_test_launches = []

    def native_engine(**options):
        sim = engine(path="native", **options)
        self_test_launches.append(gpu.count("cuLaunchKernel"))
        return sim

    run_random_traffic(native_engine, small_pool, seed)
    assert gpu.count("cuLaunchKernel") > self_test_launches[-1]


def run_random_traffic(engine, small_pool, seed):
    rng, layers = random.Random(seed), MODELS[seed % len(MODELS)]
    mode = [{}, {"async_scheduling": True}, {"speculative": "mamba" not in layers}][seed % 3]
    options = {"layers": layers, "blocks": 40, "max_model_len": 200, **mode}
    sims = [
        engine(extra={"master": small_pool.address}, max_num_batched_tokens=chunk, tp=2, **options)
        for chunk in (48, 200)
    ]
    gates = [Gate(sim, puts=puts, ranks=[1]) for sim in sims for puts in (True, False)]
    wanted = [{}, {}]
    for step in range(250):
        sim = sims[side := rng.randrange(2)]
        if step < 200 and rng.random() < 0.2:
            tokens = prompt(rng.randrange(4), rng.randint(1, 120)) + prompt(step, rng.randrange(9))
            length = rng.randint(1, 30)
            wanted[side][sim.add(tokens, length).request_id] = length
        if wanted[side] and rng.random() < 0.03:
            sim.core.abort_requests([victim := rng.choice([*wanted[side]])])
            del wanted[side][victim]
        if rng.random() < 0.03:
            small_pool.corrupt(rng.randrange(1 << 20), 1)
        for gate in gates:
            for handle in gate.held:
                if rng.random() < 0.3:
                    handle.release()
        sim.step()
    for gate in gates:
        gate.open()
    while any(sim.scheduler.has_requests() for sim in sims):
        for sim in sims:
            sim.step()

    for sim, lengths in zip(sims, wanted, strict=True):
        sim.drain()
        for request_id, length in lengths.items():
            sim.check(request_id, length)
            assert sim.reports[request_id]["pending_blocks"] == 0
        assert not (
            sim.side._requests.by_id or sim.side._reporter._pending or sim.side._loads._loads
        )
    assert sum(sim.stats["loaded_tokens"] for sim in sims) > 0
