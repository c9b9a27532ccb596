"""Tests `kvpool doctor --gpu`, on the stand-in CUDA driver and on a host with no GPU."""

import functools
import json
import math
from types import SimpleNamespace

import pytest
from support.pool import free_port, run_kvpool

torch = pytest.importorskip("torch")

from support.cuda_stand_in.gpu import (
    DEVICE,
    DEVICE_BIT,
    tensors_on_gpu,
)

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.transfer_engine import (
    engine,
    machine,
)
from kvpool_client._transfer.device import portable, runtime
from kvpool_server.cli import main
from kvpool_server.doctor.gpu import check_gpus
from kvpool_server.doctor.gpu.rate import RateTest

pytestmark = pytest.mark.slow


def stand_in_check(min_share=0):
    """Returns check_gpus for the stand-in, with a short rate test that any speed passes."""
    rate_test = RateTest(blocks=2, max_passes=2, min_share=min_share)
    return functools.partial(check_gpus, list_devices=lambda: [DEVICE], rate_test=rate_test)


@pytest.fixture
def driver(monkeypatch, tmp_path, caplog):
    """The stand-in driver, as the only GPU of a host with no NIC."""
    caplog.set_level("NOTSET", "kvpool_client")  # The command changes it.
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    for name, function in {
        "mem_get_info": lambda _: (1 << 30, 80 << 30),
        "get_device_name": lambda _: "Stand-in",
        "empty_cache": lambda: None,
    }.items():
        monkeypatch.setattr(torch.cpu, name, function, raising=False)
    with tensors_on_gpu() as driver:
        yield driver
    driver.reset()


@pytest.fixture
def doctor(driver, capsys, monkeypatch):
    """Runs the command with no master, and returns the device's findings by the check's name."""

    def run(**options):
        monkeypatch.setattr("kvpool_server.doctor.gpu.check_gpus", stand_in_check(**options))
        assert main(["doctor", "--gpu", "--json", "--master", f"127.0.0.1:{free_port()}"]) == 1
        rows = json.loads(capsys.readouterr().out)["checks"]
        assert all(bool(row["fix"]) == (row["state"] != "ok") for row in rows)
        named = {row["check"].partition(f"{DEVICE} ")[2]: SimpleNamespace(**row) for row in rows}
        return {name: finding for name, finding in named.items() if name}

    return run


@pytest.fixture
def mooncake(monkeypatch, tmp_path):
    """A mock of Mooncake's CUDA build, on a host with an RDMA device."""
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "dev/infiniband/uverbs0").touch()
    monkeypatch.setenv("WITH_NVIDIA_PEERMEM", "1")
    mock = SimpleNamespace(code=0, registered=[], unregistered=[])
    binding = SimpleNamespace(
        initialize=lambda *_: 0,
        batch_register_memory=lambda addresses, *_: mock.registered.extend(addresses) or mock.code,
        batch_unregister_memory=mock.unregistered.extend,
    )
    module = SimpleNamespace(__file__=None, SUPPORT_CUDA=True, TransferEngine=lambda: binding)
    monkeypatch.setattr(engine, "check_available", lambda _: module)
    monkeypatch.setattr(engine.build, "lacks_transport", lambda *_: False)
    return mock


def gpudirect(*protocols, **settings):
    """Returns the GPUDirect finding, for a pool that uses these protocols."""
    return [*stand_in_check()(Settings(**settings), protocols)][-1]


def test_a_healthy_gpu_passes_and_gets_its_memory_back(driver, doctor):
    held = [driver.count(name) for name in ("allocated_bytes", "pinned_bytes")]
    found = doctor()
    assert {name: finding.state for name, finding in found.items()} == dict.fromkeys(
        ("memory", "path", "rate", "GPUDirect"), "ok"
    )
    assert found["path"].detail.startswith("native; it passed its self-test")
    assert found["rate"].detail.count("of a plain pinned copy") == 2
    assert "not needed" in found["GPUDirect"].detail
    assert driver.count("largest_pin_bytes") > 4 << 20
    assert [driver.count(name) for name in ("allocated_bytes", "pinned_bytes")] == held


def test_a_failed_self_test_is_a_warning_with_its_cause(driver, doctor):
    driver.fail("wrong_bytes")
    found = doctor()
    assert (found["path"].state, found["rate"].state) == ("warn", "ok")
    assert found["path"].detail.startswith("portable") and "wrong bytes" in found["path"].detail


def test_the_portable_path_is_expected_of_other_makers_devices(doctor, monkeypatch):
    monkeypatch.setattr(runtime, "cuda_ordinal", lambda _: None)
    path = doctor()["path"]
    assert path.state == "ok" and "not an NVIDIA GPU" in path.detail


def test_the_doctor_fails_if_no_path_works(driver, doctor, monkeypatch):
    driver.fail("cuModuleLoadData")
    monkeypatch.setattr(portable._Buffers, "scatter", lambda *_: None)
    found = doctor()
    assert found["path"].state == "fail" and "rate" not in found
    assert "cuModuleLoadData" in found["path"].detail and "a get" in found["path"].detail
    assert "kvpool doctor" not in found["path"].detail


def test_wrong_bytes_after_the_self_test_fail(driver, doctor):
    driver.fail("wrong_bytes", after=6)
    found = doctor()
    assert (found["path"].state, found["checks"].state) == ("ok", "fail")
    assert "a get failed" in found["checks"].detail


def test_memory_that_cannot_be_pinned_is_a_warning(driver, doctor):
    driver.fail("cuMemHostRegister_v2")
    rate = doctor()["rate"]
    assert rate.state == "warn" and "cuMemHostRegister" in rate.detail


def test_a_low_rate_is_a_warning(doctor):
    assert doctor(min_share=math.inf)["rate"].state == "warn"


@pytest.mark.parametrize("has_room_for_torch", [True, False])
def test_a_full_card_is_named_and_left_alone(driver, doctor, monkeypatch, has_room_for_torch):
    def mem_get_info(_):
        if not has_room_for_torch:
            raise RuntimeError("CUDA error: out of memory\nCompile with TORCH_USE_CUDA_DSA")
        return 100 << 20, 80 << 30

    monkeypatch.setattr(torch.cpu, "mem_get_info", mem_get_info)
    (memory,) = doctor().values()
    assert memory.state == "warn" and "the card is full" in memory.detail
    assert driver.count("cuMemAlloc_v2") == 0


def test_gpudirect_registers_device_memory_and_unregisters_it(driver, mooncake):
    finding = gpudirect("rdma")
    assert finding.state == "ok" and "registered 2.0 MiB of it for rdma" in finding.detail
    assert mooncake.registered == mooncake.unregistered and mooncake.registered[0] & DEVICE_BIT


def test_a_refused_registration_matters_unless_the_pool_is_on_tcp(driver, mooncake):
    mooncake.code = -202
    for finding in (gpudirect("rdma"), gpudirect()):
        assert finding.state == "warn" and "modprobe nvidia-peermem" in finding.fix
    finding = gpudirect("tcp")
    assert finding.state == "ok" and "not needed" in finding.detail
    assert "with rdma it would not work" in finding.detail
    mooncake.registered.clear()
    assert gpudirect("tcp", protocol="tcp").state == "ok" and not mooncake.registered


def test_gpudirect_fails_if_the_protocol_in_use_does_not_start(driver):
    finding = gpudirect("rdma")
    assert finding.state == "fail" and "no RDMA device" in finding.fix


@pytest.mark.parametrize(
    ("torch_source", "cause"),
    [
        (None, "sees no GPU"),
        ("raise ModuleNotFoundError(name='torch')", "torch is not installed"),
        ("raise OSError('no libcudnn.so.9')", "torch does not load: no libcudnn.so.9"),
    ],
)
def test_the_command_fails_plainly_without_a_gpu_or_torch(cluster, tmp_path, torch_source, cause):
    pool = cluster.serve()  # The doctor would also report what other tests did to a shared one.
    environment = {"CUDA_VISIBLE_DEVICES": "", "KVPOOL_TIMEOUT_S": "20"}
    if torch_source:
        (tmp_path / "torch.py").write_text(torch_source)
        environment["PYTHONPATH"] = str(tmp_path)
    ran = run_kvpool("doctor", "--gpu", "--json", "--master", pool.address, **environment)
    (failure,) = (row for row in json.loads(ran.stdout)["checks"] if row["state"] == "fail")
    assert ran.returncode == 1 and "Traceback" not in ran.stderr
    assert failure["check"] == "GPU" and cause in failure["detail"] and failure["fix"]
