"""The background thread of an agent, or of a connector's worker side."""

import contextlib
import functools
import logging
import threading

from kvpool_client._agent.embedded_node import EmbeddedNode
from kvpool_client._agent.prober import Prober
from kvpool_client._common.config.settings import DEFAULT_STAGING_BYTES, Settings
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.transfer_engine import check_available
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.manager import TransferManager

logger = logging.getLogger(__name__)

_INTERVAL_S = 0.5
# A large pool has many clients, whose reports would keep its master busy. So a client with no
# news reports only in every nth interval, where n grows with the number of segments.
_SEGMENTS_PER_INTERVAL = 8
_MAX_INTERVALS_PER_REPORT = 20
_INTERVALS_PER_COUNT = 600  # How often it counts the segments again.


class Upkeep:
    """A thread that does an agent's periodic work, twice a second.

    It joins the pool once a master answers, starts the embedded node, reports traffic and troubles
    to the master, and closes the links to nodes that have failed.
    """

    def __init__(
        self, settings: Settings, master: MasterClient, transfers: TransferManager
    ) -> None:
        """It owns `master` and `transfers` from here on, and closes them if it fails to start."""
        self._settings, self._master, self._transfers = settings, master, transfers
        self._embedded_node: EmbeddedNode | None = None
        self._joined = False
        self._wants_nic = False
        self._segment_count = 0
        self._intervals = 0
        self._unreported_intervals = 0
        self._closing = threading.Event()
        try:
            if settings.protocol not in (None, "tcp"):
                check_available(settings.protocol)
            self._join()
        except PoolUnavailable as error:
            logger.warning("kvpool will join the pool when it appears: %s", error)
        except BaseException:
            transfers.close()
            if self._embedded_node:
                self._embedded_node.close()
            master.close()
            raise
        transfers.troubles.on_change = functools.partial(setattr, master, "troubles")
        self._prober = Prober(transfers, master.list_nodes, settings.timeout_s)
        self._thread = threading.Thread(target=self._run, name="kvpool-upkeep", daemon=True)
        self._thread.start()

    def prepare_nic(self) -> None:
        """Has the thread start the Transfer Engine and register the cache, if a node needs that.

        Otherwise it happens at the first transfer, and a request waits for it.
        """
        self._wants_nic = True

    def close(self) -> None:
        self._closing.set()
        self._prober.close()
        self._thread.join(2 * self._settings.timeout_s + _INTERVAL_S)
        self._transfers.close()
        self._report()
        if self._embedded_node:
            self._embedded_node.close()
        self._master.close()

    def _join(self) -> None:
        transports = self._transfers.transports
        sizes = self._master.parse_sizes(self._settings.typed_sizes())
        self._joined = True
        self._segment_count = self._master.segment_count
        staging_bytes = sizes.get("local_buffer_size") or DEFAULT_STAGING_BYTES
        transports.nics.staging_bytes.set_result(staging_bytes)
        if size_bytes := sizes.get("global_segment_size"):
            self._embedded_node = EmbeddedNode(self._settings, size_bytes, transports.nics.npu)
            if self._closing.is_set():  # close() may have stopped waiting for this start.
                self._embedded_node.close()
                return
            self._master.parse_sizes({})  # This call also lists the new node.
        for node in self._master.local_nodes:
            transports.get(node)  # Maps its segment ahead of the first transfer.

    def _start_nic(self) -> None:
        transports = self._transfers.transports
        if node := next(filter(transports.needs_nic, self._master.list_nodes()), None):
            transports.get(node)
        self._wants_nic = False

    def _run(self) -> None:
        while not self._closing.wait(_INTERVAL_S):
            try:
                self._transfers.prune()
                self._prober.tick()
                self._report_if_due()
                if not self._joined:
                    self._join()
                if self._wants_nic:
                    self._start_nic()
            except PoolUnavailable:
                pass
            except ConfigError as error:
                self._joined = True
                self._wants_nic = False
                logger.error("kvpool goes on without a setting: %s", error)
                staging_bytes = self._transfers.transports.nics.staging_bytes
                if not staging_bytes.done():
                    staging_bytes.set_result(DEFAULT_STAGING_BYTES)
            except Exception:  # Without this thread, a node that had failed once would stay failed.
                self._wants_nic = False
                logger.exception("kvpool failed in the background")

    def _report_if_due(self) -> None:
        self._intervals += 1
        self._unreported_intervals += 1
        due = min(self._segment_count // _SEGMENTS_PER_INTERVAL, _MAX_INTERVALS_PER_REPORT)
        if self._unreported_intervals >= due or self._transfers.troubles.has_news():
            self._unreported_intervals = 0
            self._report()
        else:
            self._transfers.troubles.forget_healthy()  # By the next report it would be out of date.
        # Not at each reconnection, since a master that has just started knows few of the segments.
        if self._intervals % _INTERVALS_PER_COUNT == 0:
            self._segment_count = len(self._master.list_nodes())

    def _report(self) -> None:
        traffic, troubles = self._transfers.traffic.drain(), self._transfers.troubles
        healthy = troubles.take_healthy()
        if traffic or healthy or troubles.message is not None:
            report = pb.ReportRequest(
                traffic=traffic, troubles=troubles.message, healthy_segments=healthy
            )
            with contextlib.suppress(PoolUnavailable):
                self._master.report(report)
