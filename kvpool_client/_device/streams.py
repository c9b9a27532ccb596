"""Orders work after a device's current stream."""

import torch


def wait_for_stream(device: torch.device) -> None:
    record_event(device).synchronize()


def record_event(device: torch.device) -> torch.Event:
    runtime = torch.get_device_module(device)
    event = runtime.Event()
    event.record(runtime.current_stream(device))
    return event
