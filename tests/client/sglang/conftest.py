"""These tests need SGLang. tests/system/test_sglang_backend.py runs them in its environment."""

import importlib.util
import uuid

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("sglang") else ["test_*.py"]


@pytest.fixture
def model(tmp_path):
    """A model with weights that no other test has."""
    from support.sglang.ranks import write_model

    return write_model(tmp_path / "model", seed=uuid.uuid4().int >> 66)


@pytest.fixture
def engine(model, pool):
    """Starts engines, by default of that model and on the shared pool, and ends them afterwards."""
    from support.sglang.ranks import Engine, close

    engines = []

    def start(kind="mha", model=model, master=pool.address, **options):
        engines.append(Engine(model, master, kind, **options))
        return engines[-1]

    yield start
    close(rank for each in engines for rank in each.ranks)
