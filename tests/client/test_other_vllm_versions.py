"""Installing kvpool leaves an unsupported vLLM working, whatever that version lacks."""

import importlib.machinery
import logging
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
from support.wheels import sources_of

from kvpool_client import _plugin
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.ascend_backend import ASCEND_BACKENDS

KV_FACTORY = "vllm.distributed.kv_transfer.kv_connector.factory"
EC_FACTORY = "vllm.distributed.ec_transfer.ec_connector.factory"


@pytest.mark.slow
def test_vllm_0_11_loads_the_plugins_and_serves_without_the_pool():
    pytest.importorskip("vllm")  # For its dependencies.
    sources = sources_of("vllm==0.11.0")
    env = os.environ | {"PYTHONPATH": str(sources), "VLLM_PLUGINS": "kvpool,kvpool_ascend"}
    command = [sys.executable, "-m", "client.vllm_0_11_engine"]
    tests = Path(__file__).parents[1]
    result = subprocess.run(command, env=env, cwd=tests, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name in ("KVPoolConnector", "RecomputeScheduler"):
        prefix = f"serves without kvpool's {name}: "
        assert f"{prefix}kvpool is not tested with vLLM 0.11.0" in result.stdout
        assert f"{prefix}it does not work with this build of vLLM 0.11.0" in result.stdout


@pytest.fixture
def install(monkeypatch):
    """Puts a fake module in place of any real one."""

    def install(name, **attributes):
        module = types.ModuleType(name)
        vars(module).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return install


@pytest.fixture
def factories(install):
    """The connector factories of a fake, unsupported vLLM, by module. They have no registry."""
    kv, ec = (mock.Mock(spec=["register_connector"]) for _ in range(2))
    install("vllm", __version__="0.99.0")
    install(KV_FACTORY, KVConnectorFactory=kv)
    install(EC_FACTORY, ECConnectorFactory=ec)
    return {KV_FACTORY: kv, EC_FACTORY: ec}


@pytest.fixture
def log(caplog, monkeypatch):
    logger = logging.getLogger("vllm")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.DEBUG, "vllm")
    return caplog


@pytest.mark.parametrize("broken", [KV_FACTORY, EC_FACTORY], ids=["KV", "EC"])
@pytest.mark.parametrize("fault", ["module", "class", "signature", RuntimeError, SystemExit])
def test_a_broken_factory_is_skipped_quietly_and_the_other_is_used(
    factories, install, log, broken, fault
):
    factory = factories.pop(broken)
    if fault == "module":
        sys.modules[broken] = None
    elif fault == "class":
        install(broken)
    elif fault == "signature":
        factory.register_connector = lambda name: None
    else:
        factory.register_connector.side_effect = fault

    _plugin.register()
    (other,) = factories.values()
    other.register_connector.assert_called_once()
    assert [record.levelname for record in log.records] == ["DEBUG"]


@pytest.mark.parametrize("version", ["0.99.0", "dev", None])
@pytest.mark.parametrize("opt_in", ["", "maybe", "true"])
def test_no_class_of_an_unsupported_version_is_changed_unless_the_user_opts_in(
    factories, install, monkeypatch, version, opt_in
):
    kv = type("KVTransferConfig", (), {"has_connector": lambda self, name: False})
    ec = type("ECTransferConfig", (), {"is_encode_only": property(lambda self: False)})
    before = [dict(vars(kv)), dict(vars(ec))]
    install("vllm", __version__=version)
    install("vllm.config", KVTransferConfig=kv, ECTransferConfig=ec)
    monkeypatch.setenv("KVPOOL_TRY_UNTESTED_VLLM", opt_in)
    _plugin.register()
    assert [vars(kv) != before[0], vars(ec) != before[1]] == [opt_in == "true"] * 2


def test_a_base_class_that_has_moved_is_found_through_the_factory(install, monkeypatch):
    base = type("Base", (), {"__module__": "vllm.elsewhere"})
    install("vllm.elsewhere")
    install(KV_FACTORY, KVConnectorBase=base)
    monkeypatch.setitem(sys.modules, KV_FACTORY.replace("factory", "v1.base"), None)
    assert versions.kv_connector_types() == ((base,), object)


def test_a_supported_version_that_lacks_the_front_end_hook_gets_a_warning(factories, install, log):
    install("vllm", __version__="0.35.0")
    install("vllm.config")
    _plugin.register()
    assert [record.levelname for record in log.records] == ["WARNING"]


def test_ctrl_c_still_stops_start_up(factories):
    factories[KV_FACTORY].register_connector.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        _plugin.register()


@pytest.mark.parametrize("fault", ["spec", "table", "read-only table", OSError, SystemExit])
def test_a_vllm_ascend_that_cannot_take_the_backend_is_skipped_quietly(
    install, log, monkeypatch, fault
):
    package, backends = install("vllm_ascend"), install(ASCEND_BACKENDS)
    if fault == "spec":
        package.__spec__ = None
    elif fault == "read-only table":
        backends.backend_map = types.MappingProxyType({})
    elif fault != "table":
        monkeypatch.setattr(importlib, "import_module", mock.Mock(side_effect=fault))

    _plugin.register_ascend_backend()
    assert [record.levelname for record in log.records] == ["DEBUG"]
