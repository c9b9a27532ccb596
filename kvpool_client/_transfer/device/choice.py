"""Chooses the fastest path to a device that passes the self-test."""

import logging
from collections.abc import Sequence

import torch

from kvpool_client._common.errors import ConfigError
from kvpool_client._memory.views import Span
from kvpool_client._native import DataPlane
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.cuda import CudaPath
from kvpool_client._transfer.device.loopback import DeviceHangError
from kvpool_client._transfer.device.path import DevicePath
from kvpool_client._transfer.device.portable import PortablePath
from kvpool_client._transfer.device.self_test import check_table, run_self_test

logger = logging.getLogger(__name__)

# Keeps alive the paths whose device hung, since it may still write to their buffers.
_hung_paths: list[DevicePath] = []


def choose_path(plane: DataPlane, device: torch.device, cache: Sequence[Span] = ()) -> DevicePath:
    """Return the native path if it passes the self-test, or else the portable path.

    `cache` is the memory on the device that the path will move. Raises ConfigError if neither
    works.
    """
    ordinal = runtime.cuda_ordinal(device)
    reason = "it is not an NVIDIA GPU"
    if ordinal is not None:
        try:
            path = _tested(plane, device, CudaPath(plane, device, ordinal))
        except Exception as error:
            reason = f"the native path failed: {error}"
        else:
            message = "kvpool moves blocks on %s by the native path, and takes %d MiB of its memory"
            logger.info(message, device, path.device_bytes >> 20)
            return path
    try:
        check_table(device, cache)
        path = _tested(plane, device, PortablePath(plane, device, reason))
    except Exception as error:
        raise ConfigError(
            f"kvpool cannot move blocks on {device}. The portable path failed: {error}. It was "
            f"tried because {reason}. Leave 128 MiB of the device free, and run "
            "'kvpool doctor --gpu'."
        ) from error
    logger.warning(
        "kvpool moves blocks on %s by the slower, portable path, and takes %d MiB of its memory, "
        "because %s",
        device,
        path.device_bytes >> 20,
        reason,
    )
    return path


def _tested(plane: DataPlane, device: torch.device, path: DevicePath) -> DevicePath:
    """Return the path if it passes the self-test. Otherwise free its memory and raise."""
    try:
        run_self_test(plane, device, path)
    except DeviceHangError:
        _hung_paths.append(path)
        raise
    except Exception as error:
        path.close()
        raise RuntimeError("; ".join([str(error), *plane.take_problems()])) from error
    return path
