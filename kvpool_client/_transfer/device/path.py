"""The interface through which the transfer manager reaches a device's memory."""

from abc import ABC, abstractmethod

from kvpool_client._native import Device, Pending


class DevicePath(ABC):
    """The base class of the native path and the portable path to one device.

    A path allocates all the device memory that it will need when it is made.
    """

    native: Device  # The C++ object through which the data plane's workers move bytes.
    device_bytes: int  # How much of the device's memory it takes.
    why_portable = ""  # Why the native path could not be used. Empty for the native path.
    sums_in_place = True  # Whether it can take checksums without a copy, as a zero-copy put needs.

    @property
    def is_portable(self) -> bool:
        return bool(self.why_portable)

    @abstractmethod
    def queued_work(self) -> Pending:
        """Return a marker that ends with the work that this thread has queued on the device."""

    @abstractmethod
    def close(self) -> None:
        """Free its memory. No transfer may be using it."""
