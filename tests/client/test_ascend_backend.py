"""KVPoolBackend under vllm-ascend's own base class and backend table."""

import ast
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.pool import free_port

from client.transfer.ascend.backend import backend_under, register_buffers
from kvpool_client import ConfigError

pytest.importorskip("vllm")

from support.cuda_stand_in.gpu import DEVICE, tensors_on_gpu

from client.transfer.device.caches import random_bytes, traffic
from client.transfer.device.recording_transfer_engine import RecordingTransferEngine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["0.23.0", "0.35.0rc1"])
def backend_class(request):
    with backend_under(request.param) as backend_class:
        yield backend_class


def pieces(layers, blocks):
    addresses = [[layer[block].ctypes.data for layer in layers] for block in blocks]
    return addresses, [[layer[0].nbytes for layer in layers]] * len(blocks)


def test_blocks_come_back_by_raw_address(backend_class, pool, namespace, monkeypatch):
    monkeypatch.setenv("KVPOOL_MASTER", pool.address)
    monkeypatch.setenv("KVPOOL_NAMESPACE", namespace)
    assert backend_class.__base__.__module__.startswith("vllm_ascend")
    worker, scheduler = (
        backend_class(None, lazy_init=True),
        backend_class.create_scheduler_client(None),
    )
    layers = [np.random.default_rng(0).random((4, width)) for width in (3, 50)]
    targets = [np.ones_like(layer) for layer in layers]
    worker.set_device()

    assert worker.put(["a", "b"], *pieces(layers, [3, 1])) == [True, True]
    assert scheduler.batch_is_exist(["b", "c"]) == [1, 0]
    assert worker.get(["b", "c"], *pieces(targets, [0, 2])) == [0, -1]
    for layer, target in zip(layers, targets, strict=True):
        assert np.array_equal(target[0], layer[1])
        assert not target[2].any() and target[1].all()
    assert worker.get(["b"], *pieces(targets[:1], [0])) == [-1]


def test_without_a_pool_everything_is_a_miss(backend_class):
    extra = {"backend": "kvpool", "master": f"127.0.0.1:{free_port()}", "timeout_s": "0.5"}
    backend, layers = backend_class(None, extra_config=extra), [np.ones((1, 8))]
    assert backend.put(["a"], *pieces(layers, [0])) == [False]
    assert backend.exists(["a"]) == [0]
    assert backend.get(["a"], *pieces(layers, [0])) == [-1]


def test_a_nic_reads_the_cache_itself_and_a_block_that_the_pool_has_is_not_read(
    backend_class, cluster, monkeypatch
):
    pytest.importorskip("mooncake.engine", exc_type=ImportError)
    node = cluster.serve("64MB", "--protocol", "engine-tcp")
    layers, engine = (
        [random_bytes(4, size) for size in (4096, 96, 300_000)],
        RecordingTransferEngine(node),
    )
    monkeypatch.setattr(f"{backend_class.__module__}._current_npu", lambda: DEVICE)
    with tensors_on_gpu(is_nvidia=False) as gpu, engine.installed():

        def blocks(*ids):
            addresses = [[gpu.address_of(layer[block]) for layer in layers] for block in ids]
            return addresses, [[4096, 96, 300_000]] * len(ids)

        settings = {"master": node.address, "shared_memory": False, "timeout_s": 20}
        backend = backend_class(None, extra_config=settings)
        caches = {gpu.address_of(layer): layer.nbytes for layer in layers}
        register_buffers(backend, caches.items())
        assert backend.put(["a"], *blocks(1)) == [True]
        assert backend.put(["a", "b"], *blocks(1, 2)) == [True, True]
        assert [(piece.address, piece.size) for piece in engine.pieces if piece.on_device] == [
            (gpu.address_of(layer[block]), layer[block].nbytes)
            for block in (1, 2)
            for layer in layers[::2]
        ]
        assert backend.get(["b", "c"], *blocks(0, 3)) == [0, -1]
        assert all(layer[0].equal(layer[2]) and not layer[3].any() for layer in layers)

        backend.unregister_kv_caches()
        assert not caches.keys() & engine.registered.keys()
        backend.restore_kv_caches()
        assert caches.items() <= engine.registered.items()
        backend.close()
    assert traffic(node, "staged_bytes", "put") == 2 * 96
    assert traffic(node, "portable_bytes", "put") == 2 * 304_192


def test_an_npu_that_fails_the_self_test_costs_only_misses(
    backend_class, pool, monkeypatch, caplog
):
    layer = random_bytes(1, 100)
    monkeypatch.setattr(f"{backend_class.__module__}._current_npu", lambda: DEVICE)
    monkeypatch.setattr("kvpool_client._transfer.device.portable._Buffers.gather", None)
    with tensors_on_gpu(is_nvidia=False) as gpu:
        backend = backend_class(None, extra_config={"master": pool.address})
        register_buffers(backend, [(gpu.address_of(layer), 100)])
        assert backend.put(["a"], [[gpu.address_of(layer)]], [[100]]) == [False]
        assert backend.get(["a"], [[gpu.address_of(layer)]], [[100]]) == [-1]
        backend.close()
    assert "going on without the pool: kvpool cannot move blocks" in caplog.text


class Owner:
    """Stands for the worker and the scheduler of AscendStoreConnector, which need an NPU."""

    def __init__(self, construct, groups=1, load_async=False, use_layerwise=False):
        self.kv_cache_config = SimpleNamespace(kv_cache_groups=[None] * groups)
        self.load_async, self.use_layerwise = load_async, use_layerwise
        self.backend = construct()


class Engine:
    """An engine core that records its calls to the workers."""

    def __init__(self, backend_class, executor="mp"):
        parallel = SimpleNamespace(distributed_executor_backend=executor)
        self.worker = Owner(lambda: backend_class(parallel))
        self.worker_calls = []
        self.model_executor = SimpleNamespace(collective_rpc=self.worker_calls.append)
        self.scheduler = Owner(lambda: backend_class.create_scheduler_client(parallel))

    def collective_rpc(self, method):
        self.model_executor.collective_rpc(method)


def sources_beside(backend_class):
    return Path(sys.modules[backend_class.__base__.__module__].__file__).parents[1]


def test_vllm_ascend_sets_what_the_backend_reads_before_it_constructs_one(backend_class):
    for file, creation in (
        ("pool_worker.py", "real_backend("),
        ("pool_scheduler.py", "create_scheduler_client("),
    ):
        source = ast.unparse(ast.parse((sources_beside(backend_class) / file).read_text()))
        before = source[: source.index(creation)]
        for name in vars(Owner(object)).keys() - {"backend"}:
            assert f"self.{name} = " in before, (file, name)


@pytest.mark.parametrize("load_async", [False, True])
def test_a_hybrid_model_is_refused_where_a_failed_get_is_only_logged(backend_class, load_async):
    source = sources_beside(backend_class) / ("kv_transfer.py" if load_async else "pool_worker.py")
    only_logs = "KV load failed for hybrid request" in source.read_text()

    def start(groups):
        Owner(lambda: backend_class(None), groups, load_async).backend.close()

    start(groups=1)
    if only_logs:
        with pytest.raises(ConfigError, match=r'failed to load.*"load_async": true'):
            start(groups=2)
    else:
        start(groups=2)


def test_set_ups_that_could_use_wrong_kv_are_refused(backend_class):
    with pytest.raises(ConfigError, match="no layerwise mode"):
        Owner(lambda: backend_class(None), use_layerwise=True)
    with pytest.raises(ConfigError, match="cannot watch for weight updates"):
        Engine(backend_class, "external_launcher")
    with pytest.raises(ConfigError, match="cannot watch for weight updates"):
        Owner(lambda: backend_class.create_scheduler_client(None))


def test_an_engine_leaves_the_pool_before_its_weights_can_change(
    backend_class, pool, namespace, monkeypatch, caplog
):
    monkeypatch.setenv("KVPOOL_MASTER", pool.address)
    monkeypatch.setenv("KVPOOL_NAMESPACE", namespace)
    engine, block = Engine(backend_class), [np.ones((1, 8))]
    assert engine.worker.backend.put(["old"], *pieces(block, [0])) == [True]
    engine.collective_rpc("has_incomplete_weight_update")
    assert engine.scheduler.backend.exists(["old"]) == [1]

    engine.collective_rpc("update_weights")
    engine.collective_rpc("finish_weight_update")
    _, stop, *later = engine.worker_calls
    assert later == ["update_weights", "finish_weight_update"]
    assert engine.scheduler.backend.exists(["old"]) == [0]
    assert "the call 'update_weights' may change the weights" in caplog.text

    worker = backend_class(None)  # As in a process of its own, which only that call reaches.
    assert worker.exists(["old"]) == [1]
    pickle.loads(pickle.dumps(stop))(None)
    assert worker.get(["old"], *pieces(block, [0])) == [-1]
    assert worker.put(["new"], *pieces(block, [0])) == [False]
    assert backend_class(None).exists(["old", "new"]) == [1, 0]
