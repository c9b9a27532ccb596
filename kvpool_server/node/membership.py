"""Keeps a node lent to whichever master answers."""

import itertools
import logging
import threading
from collections.abc import Iterator

import grpc

from kvpool_client._address import Address
from kvpool_client._contract import HEARTBEAT_S, PROTOCOL_VERSION, SERVICE
from kvpool_client._master import open_channel
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

_RETRY_S = 0.2
_GREETING_S = 2.0


class Membership:
    def __init__(self, node: pb.Node, masters: list[Address]) -> None:
        self._greeting = pb.LendRequest(protocol_version=PROTOCOL_VERSION, node=node)
        self._masters = masters
        self.joined = threading.Event()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._stay, name="membership", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._leaving.set()
        self._thread.join(1)  # Long enough to tell a live master.

    def _stay(self) -> None:
        last_problem = None
        for master in itertools.cycle(self._masters):
            try:
                with open_channel(master) as channel:
                    self._lend(channel, master)
            except grpc.RpcError as error:
                if self.joined.is_set() or error.code() != last_problem:
                    logger.warning("waiting for a master at %s: %s", master, error.details())
                last_problem = error.code()
            self.joined.clear()
            if self._leaving.wait(_RETRY_S):
                return

    def _lend(self, channel: grpc.Channel, master: Address) -> None:
        replies = channel.stream_stream(f"/{SERVICE}/Lend")(self._messages())
        impatience = threading.Timer(_GREETING_S, replies.cancel)
        impatience.daemon = True
        impatience.start()
        for _ in replies:
            impatience.cancel()
            logger.info("lending to the master at %s", master)
            self.joined.set()

    def _messages(self) -> Iterator[bytes]:
        yield self._greeting.SerializeToString()
        while not self._leaving.wait(HEARTBEAT_S):
            yield b""
