"""Runs and controls one process of the chaos test."""

import math
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path


class Process:
    """A process on one of the hosts, which can be ended, frozen and started again."""

    def __init__(self, host, command, log_path, on_line=None):
        """`on_line` is called with this object and each line of its standard output."""
        self.name, self._log_path = log_path.stem, log_path
        self._command = ["ip", "netns", "exec", host, *map(str, command)]
        self._on_line = on_line
        self._freezes = []
        self.start()

    def start(self):
        with self._log_path.open("ab") as log:
            output = subprocess.PIPE if self._on_line else log
            self._process = subprocess.Popen(self._command, stdout=output, stderr=log)
        self._should_run = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def kill(self):
        self.terminate(signal.SIGKILL)
        self.wait()

    def terminate(self, number=signal.SIGTERM):
        self._should_run = False
        self._process.send_signal(number)

    def wait(self):
        self._process.wait(30)
        self._reader.join()

    def restart(self):
        self.wait()
        self.start()

    def freeze(self):
        self._freezes.append([time.monotonic(), math.inf])
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
        self._freezes[-1][1] = time.monotonic()

    def seconds_awake(self, start, end):
        """Returns the time between `start` and `end` in which it was not frozen."""
        frozen_s = sum(max(0, min(end, b) - max(start, a)) for a, b in self._freezes)
        return end - start - frozen_s

    @property
    def crashed(self):
        return self._should_run and self._process.poll() is not None

    def usage(self):
        folder = Path(f"/proc/{self._process.pid}")
        return {
            "MiB": _memory_kib((folder / "smaps").read_text()) / 1024,
            "descriptors": len(os.listdir(folder / "fd")),
            "threads": len(os.listdir(folder / "task")),
        }

    def _read(self):
        if output := self._process.stdout:
            with output:
                for line in output:
                    self._on_line(self, line)


def _memory_kib(smaps):
    """Returns a process's memory, counted so that only a leak makes it grow.

    Segments, which are shared, and a disk's buffers, which ask for huge pages, have a fixed size
    and are touched as needed. They count in full from the start. A disk's read buffers are left
    out: they come and go with their sockets, whose count shows a leak.
    """
    smaps = re.sub(r"^[^\n]*memfd:read_buffer.*?^VmFlags:[^\n]*", "", smaps, flags=re.M | re.S)
    mappings = re.findall(
        r"^Size: +(\d+).*?^Anonymous: +(\d+).*?^VmFlags:(.*?)$", smaps, re.M | re.S
    )
    return sum(
        int(size if {"hg", "sh"} & {*flags.split()} else touched)
        for size, touched, flags in mappings
    )
