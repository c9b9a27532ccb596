"""KVPoolBackend under vllm-ascend's own base class and backend table, on host memory."""

import importlib
import importlib.machinery
import importlib.util
import sys

import numpy as np
import pytest
from support.pool import free_port
from support.wheels import sources_of

from kvpool_client._plugin import ASCEND_BACKENDS, register_ascend_backend

pytest.importorskip("vllm")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["0.23.0", "0.35.0rc1"])
def backend_class(request):
    import vllm.platforms.interface

    sources = sources_of(f"vllm-ascend=={request.param}")
    with pytest.MonkeyPatch.context() as patch:
        # The packages above the backends set up an NPU when they are imported.
        names = ASCEND_BACKENDS.split(".")
        for depth in range(1, len(names)):
            spec = importlib.machinery.ModuleSpec(".".join(names[:depth]), None, is_package=True)
            spec.submodule_search_locations = [str(sources.joinpath(*names[:depth]))]
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if not hasattr(vllm.platforms.interface, "set_assigned_physical_gpu_ids"):
            patch.setattr(vllm.platforms.interface, "set_assigned_physical_gpu_ids", None, False)
        register_ascend_backend()
        entry = sys.modules[ASCEND_BACKENDS].backend_map["kvpool"]
        yield getattr(importlib.import_module(entry["path"]), entry["name"])
    for name in [name for name in sys.modules if name.startswith(("vllm_ascend", entry["path"]))]:
        del sys.modules[name]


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
