"""What the connector does with a GPU and its NIC at start-up, and what a job costs in Python."""

import contextlib
import gc
import json
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from support.pool import wait_until
from support.vllm.features import HAS_CACHE_READY_HOOK, HAS_EXTENSIBLE_CACHE
from support.vllm.sim import prompt
from support.vllm.sim_worker import Worker
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform, interface

from kvpool_client import ConfigError
from kvpool_client._transfer.device import portable
from kvpool_client._transfer.handle import Result
from kvpool_client.vllm import _connector

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 65)
if_vllm_asks = pytest.mark.skipif(not HAS_EXTENSIBLE_CACHE, reason="this vLLM does not ask")


@pytest.mark.parametrize(("path", "mebibytes"), [("native", 99), ("portable", 74)])
def test_all_device_memory_is_taken_when_the_cache_is_registered(engine, gpu, path, mebibytes):
    sim = engine(path=path)
    (device_path,) = sim.worker_sides[0]._transfers._devices.values()
    assert device_path.device_bytes >> 20 == mebibytes
    allocations = gpu.count("cuMemAlloc_v2")
    sim.run(TOKENS)
    sim.forget()
    assert (sim.hit(TOKENS), gpu.count("cuMemAlloc_v2")) == (64, allocations)


@pytest.mark.parametrize("trigger", ["on_kv_cache_ready", "first transfer"])
def test_pinning_waits_for_vllms_hook_or_the_first_transfer(engine, gpu, trigger):
    with mock.patch.object(Worker, "notify_kv_cache_ready"):
        sim = engine(path="native")
    transports = sim.worker_sides[0]._transfers.transports
    wait_until(transports.paths)  # The segment is mapped.
    (link,) = (route.link for route in transports._routes.values())
    wait_until(lambda: not sim.worker_sides[0]._upkeep._wants_nic)  # A round of upkeep has passed.
    assert link.pinned_bytes == 0

    sim.run(TOKENS) if trigger == "first transfer" else sim.workers[0].notify_kv_cache_ready()
    assert wait_until(lambda: link.pinned_bytes)


@pytest.mark.skipif(not HAS_CACHE_READY_HOOK, reason="this vLLM has no such hook")
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "in MultiConnector"])
def test_vllm_starts_the_pinning_before_any_request(engine, gpu, nested):
    transports = engine(path="native", nested=nested).worker_sides[0]._transfers.transports
    assert wait_until(lambda: any(r.link.pinned_bytes for r in transports._routes.values()))


def test_a_gpu_that_fails_the_native_self_test_takes_the_portable_path(engine, gpu, log):
    gpu.fail("wrong_bytes")
    engine(path="native").run(TOKENS)
    assert "by the slower, portable path" in log.text
    assert engine().hit(TOKENS) == 64


@pytest.mark.parametrize("broken_ranks", [2, 1])
def test_a_gpu_that_fails_both_self_tests_turns_the_connector_off(engine, gpu, log, broken_ranks):
    engine().run(TOKENS[:33])
    gpu.fail("cuModuleLoadData", times=broken_ranks)
    with mock.patch.object(portable._Buffers, "gather"):  # It moves no bytes.
        sim = engine(path="native", tp=2)
    (warning,) = {r for r in log.records if "neither load nor save" in r.message}
    assert warning.levelname == "WARNING"
    assert "in its self-test" in warning.message and "kvpool doctor --gpu" in warning.message

    report = sim.run(TOKENS, 4)
    assert (report["loaded_tokens"], report["dumped_blocks"]) == (0, [])
    sim.core.sleep(level=1)
    sim.core.wake_up()
    assert sim.hit(TOKENS) == 0


@pytest.mark.parametrize(
    ("visible_devices", "assigned", "current", "physical"),
    [("", [2, 3], 3, 3), ("4,5,6,7", [6], 2, 6), ("5", [4, 5], 0, 5), ("6,2", None, 1, 2)],
    ids=["device ids", "device ids among those visible", "ray", "only the variable"],
)
def test_a_rank_takes_the_nic_of_its_physical_gpu(
    engine, monkeypatch, visible_devices, assigned, current, physical
):
    monkeypatch.setattr(type(current_platform), "device_control_env_var", "TEST_VISIBLE_DEVICES")
    monkeypatch.setenv("TEST_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(interface, "_assigned_physical_gpu_ids", assigned)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current)
    sim = engine(extra={"device_name_per_gpu": [f"mlx5_{number}" for number in range(8)]})
    assert (
        sim.worker_sides[0]._transfers.transports.nics._settings.device_name == f"mlx5_{physical}"
    )


def access_of(extra, nested=False):
    """The name of the answer that vLLM gets while it builds its config."""
    transfer = {"kv_connector": "KVPoolConnector", "kv_connector_extra_config": extra}
    transfer |= {"kv_connector_module_path": "kvpool_client.vllm", "kv_role": "kv_both"}
    if nested:
        other = {"kv_connector": "Bystander", "kv_connector_module_path": "support.vllm.bystander"}
        children = {"connectors": [other | {"kv_role": "kv_both"}, transfer]}
        transfer = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    return KVTransferConfig(**transfer | {"kv_role": "kv_both"}).kv_cache_access().name


@if_vllm_asks
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "in MultiConnector"])
@pytest.mark.parametrize(
    ("protocol", "has_rdma", "is_rocm", "access"),
    [
        ("rdma", False, False, "REGISTERS"),
        ("rdma", True, True, "REGISTERS"),
        ("efa", True, False, "REGISTERS"),
        ("ascend", False, False, "REGISTERS"),
        ("tcp", True, False, "IN_PROCESS"),
        ("engine-tcp", True, False, "IN_PROCESS"),
        (None, True, False, "REGISTERS"),
        (None, True, True, "IN_PROCESS"),
        (None, False, False, "IN_PROCESS"),
    ],
)
def test_vllm_is_told_of_registration_only_where_a_nic_may_register_the_cache(
    monkeypatch, protocol, has_rdma, is_rocm, access, nested
):
    monkeypatch.setattr(_connector, "can_open_rdma_devices", lambda: has_rdma)
    monkeypatch.setattr(_connector, "current_platform", mock.Mock(is_rocm=lambda: is_rocm))
    assert access_of({"protocol": protocol}, nested) == access


@if_vllm_asks
def test_that_answer_follows_a_file_and_a_variable(tmp_path, monkeypatch):
    (tmp_path / "kvpool.json").write_text(json.dumps({"protocol": "rdma"}))
    assert access_of({"config": str(tmp_path / "kvpool.json")}) == "REGISTERS"
    monkeypatch.setenv("KVPOOL_PROTOCOL", "tcp")
    assert access_of({"config": str(tmp_path / "kvpool.json")}) == "IN_PROCESS"


@if_vllm_asks
@pytest.mark.parametrize("names", [["config"], ["tls_cert", "tls_key"]], ids=["config", "tls"])
def test_a_front_end_needs_none_of_the_files_that_the_settings_name(
    engine, tmp_path, monkeypatch, names
):
    monkeypatch.setattr(_connector, "can_open_rdma_devices", lambda: False)
    extra = {name: str(tmp_path / "missing") for name in names}
    assert access_of(extra) == "IN_PROCESS"
    assert access_of(extra | {"protocol": "rdma"}) == "REGISTERS"
    with pytest.raises(ConfigError, match="missing"):
        engine(extra=extra)


@if_vllm_asks
def test_a_notice_is_logged_once_and_by_the_engine(engine, log, namespace):
    """Until a connector is made, kvpool's records do not reach vLLM's log."""
    extra = {f"key_{namespace}": 1}
    access_of(extra)
    assert f"key_{namespace}" not in log.text
    engine(extra=extra)
    assert len({record for record in log.records if f"key_{namespace}" in record.message}) == 1


@contextlib.contextmanager
def counting_python_work(counts):
    """Counts this thread's lines, and its calls of Python and built-in functions."""

    def count(frame, event, argument):
        counts[event] += 1
        return count

    tracer, profiler = sys.gettrace(), sys.getprofile()
    gc.disable()  # Or another test's finalizers could run here.
    sys.settrace(count)
    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(profiler)
        sys.settrace(tracer)
        gc.enable()


def work_of_a_save_and_a_load(sim, block_count):
    """What a rank does to start each job, to poll it while it runs, and to end it."""
    tokens, side = prompt(block_count, 16 * block_count + 1), sim.worker_sides[0]
    with mock.patch.object(side, "start_step", wraps=side.start_step) as start_step:
        sim.run(tokens)
        sim.forget()
        assert sim.hit(tokens) == 16 * block_count
    steps = [call.args[0] for call in start_step.call_args_list if call.args[0].jobs]
    assert [step.jobs[0].is_save for step in steps] == [True, False]

    def poll():
        side.take_dumped(), side.take_ended_loads(), side.take_invalid_blocks()
        return side.take_metadata()

    # Its first row after each report costs a few more lines, whatever the job.
    side._transfers.traffic.add = lambda *_, **counts: None
    work = []
    for step in steps:  # Again, now that the first job of each kind has built its layout.
        start, idle_poll, end = Counter(), Counter(), Counter()
        with counting_python_work(start):
            side.start_step(step)
        (handle,) = side._jobs.running[step.jobs[0].id].handles
        wait_until(lambda: handle.done)  # noqa: B023
        with mock.patch.object(handle, "_transfer", done=False), counting_python_work(idle_poll):
            poll()
        with counting_python_work(end):
            metadata = poll()
        assert metadata.results[0].results == [bytes([Result.MOVED] * block_count)]
        work += [start, idle_poll, end]
    return work


@pytest.mark.parametrize("path", ["host", "native", "portable"])
def test_a_ranks_python_work_does_not_grow_with_blocks_layers_or_storages(engine, gpu, path):
    few = work_of_a_save_and_a_load(engine(path=path, layers=["full"]), 2)
    many = work_of_a_save_and_a_load(engine(path=path, layers=["full"] * 24, kv_heads=4), 24)
    assert all(counts["line"] and counts["c_call"] for counts in few)
    assert many == few
