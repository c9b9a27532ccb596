"""Measures the device path's speed, on a GPU or else on the stand-in CUDA driver.

docs/performance.md has the method and the targets.
"""

import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
from support.cuda_stand_in.gpu import DEVICE, tensors_on_gpu

from benchmarks.gpu import report
from benchmarks.gpu.client import BenchmarkFailed
from benchmarks.gpu.layouts import LAYOUTS, Layout
from benchmarks.gpu.measure import ON_GPU, ON_STAND_IN, Plan, Samples, measure
from kvpool_client._common.config.sources import environment_without_settings


def run() -> None:
    if run_and_print()["errors"]:
        sys.exit(1)


def run_and_print() -> dict[str, Any]:
    """Returns the report as a JSON document."""
    for name in os.environ.keys() - environment_without_settings().keys():
        del os.environ[name]  # The node must not take the settings of this host's own pool.
    torch.set_num_threads(1)  # Its other threads would go on spinning into a timed trial.
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        print(f"Measuring on {device}, {torch.cuda.get_device_name(device)}.", flush=True)
        document = benchmark(LAYOUTS, device, ON_GPU)
        document["gpu"] = torch.cuda.get_device_name(device)
    else:
        print(report.STAND_IN_NOTICE, flush=True)
        with tensors_on_gpu() as driver:
            driver.set_delay(0)
            document = benchmark(LAYOUTS, DEVICE, ON_STAND_IN)
    report.print_report(document)
    return document


def benchmark(layouts: Iterable[Layout], device: torch.device, plan: Plan) -> dict[str, Any]:
    """Returns the report's document. A layout that fails has an error in it, and no figures."""
    samples: dict[str, Samples] = {}
    errors: list[str] = []
    for layout in layouts:
        print(f"Measuring {layout.name}", flush=True)
        try:
            samples[layout.name] = measure(layout, device, plan)
            problems = samples[layout.name].errors
        except BenchmarkFailed as error:
            problems = [str(error)]
        errors += [f"{layout.name}: {problem}" for problem in problems]
    return report.summarize(samples, errors, plan)
