"""The thread that notices the end of each of an AsyncAgent's transfers."""

import queue
import threading
from concurrent.futures import Future

from kvpool_client._transfer.handle import TransferHandle

# The end of the newest transfer is seen at once, and that of any other within this time.
_POLL_S = 0.001


class TransferWatcher:
    """Completes a future for each transfer that ends. It sleeps while none runs. Thread-safe."""

    def __init__(self) -> None:
        self._added = queue.SimpleQueue[tuple[TransferHandle, Future[None]] | None]()
        self._lock = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._run, name="kvpool-transfers", daemon=True).start()

    def watch(self, handle: TransferHandle) -> Future[None]:
        ended: Future[None] = Future()
        with self._lock:
            if not self._is_closed:
                self._added.put((handle, ended))
                return ended
        ended.set_result(None)  # A closed data plane ends a transfer as it starts.
        return ended

    def close(self) -> None:
        """Call it once the data plane is closed. The thread ends after the last transfer."""
        with self._lock:
            self._is_closed = True
            self._added.put(None)

    def _run(self) -> None:
        running: dict[TransferHandle, Future[None]] = {}  # The newest is last.
        is_open = True
        while is_open or running:
            if running and self._added.empty():
                _complete_ended(running)
            else:
                is_open = self._take_added(running)

    def _take_added(self, running: dict[TransferHandle, Future[None]]) -> bool:
        """Waits for the next transfer, and adds it to `running`. Returns False after the last."""
        if (added := self._added.get()) is not None:
            running.update([added])
        return added is not None


def _complete_ended(running: dict[TransferHandle, Future[None]]) -> None:
    next(reversed(running)).wait(_POLL_S)
    for handle in [handle for handle in running if handle.done]:
        running.pop(handle).set_result(None)
