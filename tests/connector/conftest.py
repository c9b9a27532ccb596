import itertools
import logging

import pytest

pytest.importorskip("vllm")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine a healthy pool can look slow, and saves and loads would be given up."""
    monkeypatch.setattr("kvpool_client.vllm._saves._GRACE_S", 20)
    monkeypatch.setattr("kvpool_client.vllm._rates._QUICK_S", 1)


@pytest.fixture
def impatient(patient, monkeypatch):
    """The connector's own limits."""
    monkeypatch.undo()


@pytest.fixture
def transfer(pool, namespace):
    def transfer(role="kv_both", **extra):
        settings = {"master": pool.address, "tenant_id": namespace, "lookup_timeout_s": 5}
        return {
            "kv_connector": "KVPoolConnector",
            "kv_role": role,
            "kv_connector_extra_config": settings | {"timeout_s": 10} | extra,
        }

    return transfer


@pytest.fixture
def engine(tmp_path, transfer):
    """Makes simulated engines. Those of one test share a tenant."""
    from support.sim import Sim

    sims, numbers = [], itertools.count()

    def engine(role="kv_both", extra=None, nested=False, **options):
        config = transfer(role, **(extra or {}))
        if nested:
            other = {
                "kv_connector": "Bystander",
                "kv_connector_module_path": "support.bystander",
                "kv_role": "kv_both",
            }
            config = {
                "kv_connector": "MultiConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"connectors": [other, config]},
            }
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
