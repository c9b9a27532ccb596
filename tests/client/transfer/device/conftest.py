"""Fixtures that provide a real GPU or the stand-in, on the native or the portable path."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from support.cuda_stand_in.gpu import (
    DEVICE,
    tensors_on_gpu,
)

from kvpool_client._transfer.device import runtime


class Gpu(NamedTuple):
    """The device that a test runs on, and which path kvpool takes to it."""

    device: torch.device
    is_portable: bool


@pytest.fixture(params=["native", "portable"])
def gpu(request, caplog):
    """A real GPU if there is one. A test fails if kvpool has to fall back to the other path."""
    is_portable = request.param == "portable" or bool(torch.version.hip)
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_available():
            device = torch.device("cuda", 0)
            if is_portable:
                stack.enter_context(mock.patch.object(runtime, "cuda_ordinal", lambda _: None))
        else:
            device = DEVICE
            stack.enter_context(tensors_on_gpu(is_nvidia=not is_portable))
        yield Gpu(device, is_portable)
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [message for message in messages if "the native path failed" in message]


@pytest.fixture
def stand_in():
    """The native path on the stand-in, for a test that holds, counts or fails its calls."""
    with tensors_on_gpu() as driver:
        yield driver


@pytest.fixture
def portable_stand_in():
    with tensors_on_gpu(is_nvidia=False) as driver:
        yield driver
