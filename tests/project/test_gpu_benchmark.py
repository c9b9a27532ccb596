"""Tests the GPU benchmark on the stand-in driver, with trials too short to measure anything."""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest

pytest.importorskip("torch")

from support.cuda_stand_in.gpu import DEVICE, tensors_on_gpu

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(monkeypatch):
    """The benchmark's package, which is not installed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("benchmarks.gpu")


@pytest.fixture
def driver():
    with tensors_on_gpu() as driver:
        driver.set_delay(0)
        yield driver
    driver.reset()


@pytest.fixture
def plan(gpu):
    return gpu.Plan(is_gpu=False, batch_bytes=8 << 20, trial_s=0.001, rounds=1, matrix_size=16)


def test_the_layouts_have_their_models_sizes(gpu):
    shares = [layout.share() for layout in gpu.LAYOUTS]
    assert [(len(x.parts), x.part_count, x.payload_bytes) for x in shares] == [
        (80, 640, 5 << 20),
        (256, 256, 2 << 20),
        (256, 256, 2 << 20),
        (122, 122, 61 * 64 * (656 + 132)),
    ]


def test_the_stand_in_gives_no_figure_that_could_pass_for_a_gpus(gpu, driver, plan, capsys):
    document = json.loads(json.dumps(gpu.benchmark(gpu.LAYOUTS, DEVICE, plan)))
    assert (document["driver"], document["errors"], len(document["rows"])) == ("stand-in", [], 8)
    assert 0 < document["busy_over_idle"] <= 1 and 0 < document["host_busy_over_idle"] <= 1
    assert document["of_pinned_copy"] is None and driver.count("cuLaunchKernel") > 0
    given = {key for row in document["rows"] for key, value in row.items() if value is not None}
    assert given == {"layout", "direction", "busy_over_idle", "host_busy_over_idle"}
    gpu.report.print_report(document)
    output = capsys.readouterr().out
    assert "No figure here is a GPU's" in output and "GB/s" not in output


def test_the_steps_for_a_gpu_fill_in_every_figure(gpu, driver, plan, capsys):
    document = gpu.benchmark(gpu.LAYOUTS[1:2], DEVICE, dataclasses.replace(plan, is_gpu=True))
    assert document["errors"] == [] and len(document["targets"]) == 3
    assert [None in row.values() for row in document["rows"]] == [False, False]
    assert document["both_directions"][0]["of_pinned_copy"] > 0
    gpu.report.print_report(document)
    assert "Portable path, GB/s" in capsys.readouterr().out


def test_the_portable_path_is_never_reported_as_the_native_one(gpu, driver, plan):
    driver.fail("wrong_bytes")
    document = gpu.benchmark(gpu.LAYOUTS[1:2], DEVICE, plan)
    assert document["rows"] == document["targets"] == [] and document["busy_over_idle"] is None
    assert "fell back to the portable path" in document["errors"][0]
    assert "self-test" in document["errors"][0]


def test_a_wrong_byte_after_the_self_test_fails_the_layout(gpu, driver, plan):
    driver.fail("wrong_bytes", after=12)
    document = gpu.benchmark(gpu.LAYOUTS[1:2], DEVICE, plan)
    assert document["rows"] == [] and "CORRUPT" in document["errors"][0]


def test_the_worst_row_decides_a_target_and_only_overall_ratios_are_capped(gpu, plan):
    samples = gpu.Samples()
    for direction, native, product_time in (("put", 150, 1.05), ("get", 85, 1.03)):
        rates = {"pinned": 100, "native": native, "native, busy": 0.8 * native}
        samples.bytes_per_s |= {(name, direction): [rate] for name, rate in rates.items()}
        samples.product_time |= {
            ("native", direction): [product_time],
            ("pinned", direction): [1.02],
        }
    document = gpu.report.summarize({"a": samples}, [], dataclasses.replace(plan, is_gpu=True))
    assert [row["of_pinned_copy"] for row in document["rows"]] == [1.5, 0.85]
    assert (document["of_pinned_copy"], document["busy_over_idle"]) == (1, 0.8)
    assert [target["met"] for target in document["targets"]] == [False, True, False]
