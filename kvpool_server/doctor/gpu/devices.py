"""Lists the GPUs and NPUs that torch can see, and explains why there are none."""

import importlib
import importlib.util

import torch

from kvpool_server.doctor.finding import Finding


def visible_devices() -> list[torch.device]:
    """Returns every CUDA, ROCm and Ascend device. torch gives ROCm's the type "cuda" too."""
    kinds = ["cuda"]
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")  # It adds torch.npu.
        kinds.append("npu")
    modules = {kind: getattr(torch, kind) for kind in kinds}
    return [
        torch.device(kind, index)
        for kind, module in modules.items()
        if module.is_available()
        for index in range(module.device_count())
    ]


def no_device_finding() -> Finding:
    """Says whether the host lacks a device, or torch is a build for CPUs."""
    if torch.version.cuda or torch.version.hip or hasattr(torch, "npu"):
        fix = (
            "Run this on a host that has one, with a driver that is new enough for this torch. "
            "Give a container the device, as with --gpus, and check CUDA_VISIBLE_DEVICES."
        )
        return Finding("fail", "GPU", f"torch {torch.__version__} sees no GPU or NPU", fix)
    detail = f"torch {torch.__version__} is a build for CPUs, so it sees no GPU or NPU"
    fix = "Run this with the engine's Python, or install torch for CUDA or ROCm, or torch_npu."
    return Finding("fail", "GPU", detail, fix)
