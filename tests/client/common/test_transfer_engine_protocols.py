"""Tests that each protocol of the Transfer Engine starts as asked, or fails with cause and fix."""

import contextlib
import ctypes
import os
import resource
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.builds import on_build, on_the_cuda_build
from support.pool import run_kvpool
from support.sandbox import need_library

from kvpool_client import Agent, ConfigError, PutOutcome
from kvpool_client._common.transfer_engine import (
    TransferEngine,
    build,
    check_available,
    environment,
    machine,
)
from kvpool_client._common.transfer_engine import engine as transfer_engine_module
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.doctor.host import check_locked_memory
from kvpool_server.master import checks

NVIDIA_570 = {"proc/driver/nvidia/version": "NVRM version: Kernel Module  570.86.15  Thu Jan 23"}
NVIDIA_580 = {"proc/driver/nvidia/version": "NVRM version: Open Kernel Module  580.65.06  Release"}
TORCH_CUDA_12 = {"site/torch/__init__.py": "", "site/torch/version.py": "cuda: str = '12.8'\n"}
PEERMEM = {"sys/module/nvidia_peermem/refcnt": "0"}


on_the_installed_build = on_build(None)
on_the_efa_build = on_build("mooncake-transfer-engine-efa-non-cuda==0.3.13.post1")


@pytest.fixture
def fake_machine(tmp_path, monkeypatch):
    """Describes a machine by its files, its packages under site/ and the drivers of its NICs."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)

    def describe(files=None, nics=()):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for number, driver in enumerate(nics):
            device = f"sys/class/infiniband/nic{number}/device"
            describe({f"dev/infiniband/uverbs{number}": "", f"{device}/vendor": ""})
            (tmp_path / device / "driver").symlink_to(f"/sys/bus/pci/drivers/{driver}")

    return describe


@pytest.fixture
def only_fake_packages(tmp_path, monkeypatch):
    """Makes the fake machine's site/ the only place from which packages are imported."""
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    for name in ("torch", "mooncake", "mooncake.engine"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    sys.modules.pop("mooncake", None)


@pytest.fixture
def start_mock(monkeypatch, fake_machine):
    """Starts kvpool's class over a mock of Mooncake that refuses every registration."""
    monkeypatch.setattr(os, "environ", {})

    def start(protocol, is_cuda=True):
        seen = {}

        def initialize(*_):
            seen.update(os.environ)
            return 0

        binding = SimpleNamespace(
            initialize=initialize,
            batch_register_memory=lambda *_: -202,
        )
        module = SimpleNamespace(
            __file__=None, SUPPORT_CUDA=is_cuda, TransferEngine=lambda: binding
        )
        monkeypatch.setattr(transfer_engine_module, "check_available", lambda _: module)
        return TransferEngine(protocol, "127.0.0.1", ""), seen

    return start


def error_of(call, *arguments, **options):
    with pytest.raises(ConfigError) as raised:
        call(*arguments, **options)
    return str(raised.value)


def assert_engine_tcp_works(cluster):
    pool = cluster.serve("16MB", "--protocol", "engine-tcp")
    with Agent(pool.address, timeout_s=20, shared_memory=False) as agent:
        assert agent.put(["a"], [b"value"]) == [PutOutcome.STORED]
        into = bytearray(5)
        assert agent.get(["a"], [into]) == [True] and into == b"value"
        assert agent.paths == {pool.name: "engine-tcp"}


@on_the_efa_build
def test_the_efa_build_refuses_rdma_and_never_starts_tcp_for_efa(
    cluster, fake_machine, monkeypatch
):
    need_library("libfabric.so.1")
    ran = run_kvpool("node", "--protocol", "rdma")
    assert ran.returncode == 2 and "would use TCP instead. Use protocol efa" in ran.stderr
    assert "needs the Transfer Engine's NPU build" in error_of(check_available, "ascend")
    assert "no EFA device" in error_of(check_available, "efa")

    fake_machine(nics=["efa"])
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    assert build.linked_libfabric(sys.modules["mooncake.engine"])[0] in (1, 2)
    monkeypatch.setattr(build, "linked_libfabric", lambda _: (1, 17))
    assert "libfabric 1.17 is too old" in error_of(check_available, "efa")
    monkeypatch.setattr(build, "linked_libfabric", lambda _: (1, 18))
    assert "did not start" in error_of(TransferEngine, "efa", "127.0.0.1", "no-such-nic")
    assert_engine_tcp_works(cluster)


@on_the_efa_build
def test_the_efa_build_without_libfabric_says_so(tmp_path):
    (tmp_path / "libfabric.so.1").touch()  # Found before any real one, and does not load.
    for protocol, words in [("efa", "Install libfabric 1.18"), ("rdma", "Use protocol efa")]:
        ran = run_kvpool("node", "--protocol", protocol, LD_LIBRARY_PATH=str(tmp_path))
        assert ran.returncode == 2 and words in ran.stderr


@on_the_cuda_build
def test_the_cuda_build_has_both_rdma_and_efa_and_never_falls_back(
    cluster, fake_machine, monkeypatch
):
    need_library("libmlx5.so.1")
    fake_machine(nics=["efa", "mlx5_core"])
    for name in ("MC_FORCE_SHM", "MC_INTRANODE_NVLINK", "MC_USE_TENT"):
        monkeypatch.setenv(name, "1")
    for protocol in ("rdma", "efa"):
        assert build.is_for_cuda(check_available(protocol))
        assert "did not start" in error_of(TransferEngine, protocol, "127.0.0.1", "no-such-nic")
    assert_engine_tcp_works(cluster)


@on_the_installed_build
def test_an_efa_host_refuses_rdma(fake_machine):
    fake_machine(nics=["efa"])
    assert "Use protocol efa, with kvpool's extra te-efa-cpu" in error_of(check_available, "rdma")


@on_the_installed_build
def test_the_users_variables_choose_no_transport_and_are_kept(cluster, fake_machine, monkeypatch):
    names = ("MC_FORCE_TCP", "MC_FORCE_HCA", "MC_USE_TENT", "MC_USE_TEV1", "MC_INTRANODE_NVLINK")
    for name in names:
        monkeypatch.setenv(name, "yes")
    fake_machine(nics=["mlx5_core"])
    assert "did not start" in error_of(TransferEngine, "rdma", "127.0.0.1", "no-such-nic")
    assert_engine_tcp_works(cluster)
    assert {os.environ[name] for name in names} == {"yes"}


@on_the_installed_build
def test_a_transfer_engine_that_starts_another_transport_all_the_same_is_refused(
    fake_machine, monkeypatch
):
    fake_machine(nics=["mlx5_core"])
    variables_for_start = environment.variables_for_start

    @contextlib.contextmanager
    def with_a_switch_that_kvpool_does_not_hide(*arguments):
        with variables_for_start(*arguments):
            os.environ["MC_FORCE_TCP"] = "1"
            yield

    monkeypatch.setattr(environment, "variables_for_start", with_a_switch_that_kvpool_does_not_hide)
    assert "another transport in place of rdma" in error_of(TransferEngine, "rdma", "127.0.0.1", "")


@on_the_installed_build
def test_host_memory_is_registered_once_until_it_is_unregistered():
    transfer_engine = TransferEngine("engine-tcp", "127.0.0.1", "")
    memory = np.zeros(4096, np.uint8)
    assert (transfer_engine.reads_devices, transfer_engine.device_alignment) == (False, 1)
    assert "overlaps" in error_of(transfer_engine.register, transfer_engine.allocate(4096), 4096)
    transfer_engine.register(memory.ctypes.data, 4096)
    assert "overlaps" in error_of(transfer_engine.register, memory.ctypes.data, 4096)
    transfer_engine.unregister(memory.ctypes.data)
    transfer_engine.register(memory.ctypes.data, 4096)


def test_the_master_and_the_doctor_know_efa(monkeypatch, fake_machine):
    checks.check_node(pb.Node(capacity_bytes=1 << 30, port=1, protocol="efa"))
    checks.check_report(pb.ReportRequest(traffic=[pb.Traffic(path="efa", direction="put")]))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert [check_locked_memory({x}).state for x in ("efa", "ascend")] == ["fail", "ok"]


@pytest.mark.parametrize(
    ("protocol", "files", "extra"),
    [
        ("rdma", {}, "te-cpu"),
        ("rdma", TORCH_CUDA_12, "te-cpu"),  # Without a driver, a CUDA build would not load.
        ("rdma", NVIDIA_570, "te-cuda12"),
        ("rdma", NVIDIA_580, "te-cuda13"),
        ("rdma", NVIDIA_580 | TORCH_CUDA_12, "te-cuda12"),
        ("rdma", {"dev/kfd": ""}, "te-rocm"),
        ("efa", {}, "te-efa-cpu"),
        ("efa", NVIDIA_570, "te-efa"),
        ("efa", NVIDIA_580, "te-efa-cuda13"),
        ("ascend", {}, "te-npu"),
        ("engine-tcp", {"dev/davinci_manager": ""}, "te-npu"),
    ],
)
def test_the_install_hint_fits_the_machine(
    fake_machine, only_fake_packages, protocol, files, extra
):
    fake_machine(files, nics=["efa", "mlx5_core"])
    error = error_of(check_available, protocol)
    assert f"not installed. Install kvpool's extra {extra}, or use protocol tcp" in error
    assert "torch" not in sys.modules


def test_two_builds_in_one_folder_are_refused(fake_machine, only_fake_packages):
    wheels = ("mooncake_transfer_engine-0.3.14", "mooncake_transfer_engine_npu-0.3.13.post1")
    fake_machine(
        {"site/mooncake/__init__.py": ""} | {f"site/{x}.dist-info/RECORD": "" for x in wheels}
    )
    assert "overwrite each other" in error_of(check_available, "engine-tcp")


@pytest.mark.parametrize(
    ("files", "by_user", "gpus", "expected"),
    [
        ({}, None, [1, 1], "0"),
        ({}, "1", [1, 1], "1"),
        (PEERMEM, None, [1, 1], "1"),
        ({}, None, [1, 0], "1"),  # DMA-BUF would keep the NICs from opening.
        ({}, None, [], "1"),
    ],
)
def test_dma_buf_is_chosen_if_nothing_else_can_work(
    start_mock, fake_machine, monkeypatch, files, by_user, gpus, expected
):
    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    driver = SimpleNamespace(
        cuInit=lambda _: 0,
        cuDeviceGetCount=lambda count: answer(count, len(gpus)),
        cuDeviceGet=answer,
        cuDeviceGetAttribute=lambda result, _, device: answer(result, gpus[device.value]),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    fake_machine(files)
    if by_user:
        os.environ["WITH_NVIDIA_PEERMEM"] = by_user
    _, at_start = start_mock("rdma")
    assert at_start.get("WITH_NVIDIA_PEERMEM") == expected


@pytest.mark.parametrize(
    ("protocol", "is_cuda", "words"),
    [
        ("rdma", True, ["nvidia-peermem", "WITH_NVIDIA_PEERMEM=0", "the module is not loaded"]),
        ("efa", True, ["GPUDirect over EFA"]),
        ("rdma", False, ["needs a CUDA or ROCm build", "te-cuda13"]),
        ("engine-tcp", True, ["reads only host memory"]),
    ],
)
def test_refused_device_memory_names_what_gpudirect_needs(
    start_mock, fake_machine, monkeypatch, protocol, is_cuda, words
):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    monkeypatch.setattr(machine, "cuda_major_version", lambda: 13)
    transfer_engine, _ = start_mock(protocol, is_cuda)
    assert transfer_engine.reads_devices == (is_cuda and protocol != "engine-tcp")
    error = error_of(transfer_engine.register, 1 << 30, 1 << 20, on_device=True)
    assert all(word in error for word in words) and "ulimit" not in error


@pytest.mark.parametrize(
    ("limit", "status", "is_blamed"),
    [
        (1 << 16, "", True),
        (3 << 19, "", True),  # Enough for one of the two NICs.
        (1 << 30, "", False),
        (1 << 30, "VmPin:\t 1048000 kB\n", True),
        (1 << 16, "CapEff:\t0000000000004000\n", False),
        (resource.RLIM_INFINITY, "", False),
    ],
)
def test_refused_host_memory_is_blamed_on_ulimit_only_if_that_is_low(
    start_mock, fake_machine, monkeypatch, limit, status, is_blamed
):
    fake_machine({"proc/self/status": status}, nics=["mlx5_core"] * 2)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    transfer_engine, _ = start_mock("rdma", is_cuda=False)
    error = error_of(transfer_engine.allocate, 1 << 20)
    assert ("ulimit -l" in error) == is_blamed and "GPUDirect" not in error
