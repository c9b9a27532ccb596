"""Fixtures that make simulated vLLM engines with the connector, against a real pool."""

import contextlib
import itertools
import logging
from unittest import mock

import pytest

pytest.importorskip("vllm")

from support.cuda_stand_in.gpu import tensors_on_gpu

from kvpool_client._engine.limits import ConnectorLimits
from kvpool_client._memory import views
from kvpool_client._transfer.device import runtime
from kvpool_client.vllm._options import LIMITS_KEY

# What to patch on the stand-in GPU while an engine starts, which is when its path is settled.
_PATHS = {
    "native": contextlib.nullcontext,
    "portable": lambda: mock.patch.object(runtime, "cuda_ordinal", lambda device: None),
    "host": lambda real=views.place_of: mock.patch.object(views, "place_of", real),
}


@pytest.fixture
def limits():
    """The ConnectorLimits of the engines that a test makes from now on, as keyword arguments.

    On a busy machine a healthy pool can look slow, so by default these are more patient.
    """
    return {"save_grace_s": 20, "quick_load_s": 1}


@pytest.fixture
def shipped_limits(limits):
    limits.clear()


@pytest.fixture
def transfer(pool, namespace, limits):
    def transfer(role="kv_both", **extra):
        settings = {"master": pool.address, "tenant_id": namespace, "lookup_timeout_s": 5}
        settings[LIMITS_KEY] = ConnectorLimits(**limits)
        return {
            "kv_connector": "KVPoolConnector",
            "kv_role": role,
            "kv_connector_extra_config": settings | {"timeout_s": 10} | extra,
        }

    return transfer


@pytest.fixture
def gpu():
    """The stand-in GPU's driver, for a test that gives an engine a `path`."""
    with tensors_on_gpu() as driver:
        yield driver


@pytest.fixture
def engine(request, tmp_path, transfer):
    """Makes simulated engines. Those of one test share a tenant."""
    from support.vllm.sim import Sim

    sims, numbers = [], itertools.count()
    has_gpu = "gpu" in request.fixturenames
    if has_gpu:
        request.getfixturevalue("gpu")  # So that it outlasts the engines.

    def engine(role="kv_both", extra=None, nested=False, path="host", by_path=False, **options):
        assert has_gpu or path == "host", "use the gpu fixture"
        config = transfer(role, **(extra or {}))
        if by_path:
            config["kv_connector_module_path"] = "kvpool_client.vllm"
        if nested:
            other = {
                "kv_connector": "Bystander",
                "kv_connector_module_path": "support.vllm.bystander",
                "kv_role": "kv_both",
            }
            config = {
                "kv_connector": "MultiConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"connectors": [other, config]},
            }
        with _PATHS[path]():
            sims.append(Sim(tmp_path / f"model {next(numbers)}", config, **options))
        sims[-1].drain()
        return sims[-1]

    yield engine
    for sim in sims:
        sim.close()


@pytest.fixture
def log(caplog):
    """vLLM's logger, which the connector uses, does not pass records on to pytest's."""
    logger = logging.getLogger("vllm")
    caplog.set_level(logging.INFO, "vllm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
