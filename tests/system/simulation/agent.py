"""A real Agent and MasterClient, over the simulated network."""

import ctypes
import functools
from types import SimpleNamespace
from unittest import mock

import grpc
import numpy as np

from kvpool_client import Agent
from kvpool_client._agent import agent as _agent
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc import master_client as _master
from kvpool_client._common.rpc.streams import StreamEnded
from kvpool_client._native import Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from system.simulation.world import connect


class HostSettings(Settings):
    """socket_dir is the name of the agent's host."""

    def local_socket(self, socket_path):
        return socket_path if socket_path == self.socket_dir else None


def patches(cluster):
    return [
        mock.patch.object(_agent, "Settings", HostSettings),
        mock.patch.object(_agent, "TransferManager", functools.partial(Transfers, cluster)),
        mock.patch.object(_agent, "Upkeep", Upkeep),
        mock.patch.object(_master, "_Session", functools.partial(Session, cluster)),
        mock.patch.object(_master, "time", cluster.world),
    ]


def make_agent(host, namespace):
    return Agent("master:1", namespace, socket_dir=host)


class Session:
    def __init__(self, cluster, address, settings):
        self._world, self.master = cluster.world, cluster.any_master()
        self.address, self.nodes_version, self.streams = address, None, self
        self._stream, self._replies = next(self.master.streams), []
        ends = (self._reach_master, self._replies.append)
        self._up, self._down = connect(self._world, settings.socket_dir, *ends)
        self.located_at, self.is_greeted = None, True

    def call(self, method, request, deadline):
        return self._ask(lambda core: core.hello(request), deadline)

    def exchange(self, message, deadline):
        batch = pb.RequestBatch.FromString(message)

        def handle(core):
            if batch.requests[0].HasField("locate"):
                self.located_at = self._world.now
            repeats = 1 + self._world.mishap("repeated", 0.03)
            replies = [core.exchange(batch, self._stream) for _ in range(repeats)]
            return self._world.rng.choice(replies)

        return self._ask(handle, deadline).SerializeToString()

    def name_hosts(self, nodes):
        pass

    def close(self):
        self._up.send(None)

    def _ask(self, handle, deadline):
        self._up.send(handle)
        if not self._world.wait_for(lambda: self._replies, deadline) or not self._replies[0]:
            raise StreamEnded(grpc.StatusCode.UNAVAILABLE, "no answer")
        return self._replies.pop()

    def _reach_master(self, handle):
        if not self.master.is_running:
            return self._down.send(None)
        if handle:
            self._down.send(handle(self.master.core))
        else:
            self.master.core.table.abandon_writer(self._stream)
        self.master.stir()


class Upkeep:
    """It has no thread, since the simulated nodes need no mapping and no reports."""

    def __init__(self, settings, master, transfers):
        transfers.master = master
        self.close = master.close


class Transfers:
    """It moves bytes as the Transfer Engine does, which cannot take back a write."""

    def __init__(self, cluster, settings):
        self._cluster, self._world, self._host = cluster, cluster.world, settings.socket_dir
        self.located = None  # By which master, and when.

    def start(self, request, reply, values):
        session = self.master._session
        self.located = (session.master, session.located_at)
        is_put, seed = (
            request.HasField("reserve"),
            int.from_bytes(request.namespace_id[:8], "little"),
        )
        transfer = Transfer(is_put, seed, request.keys, reply.tickets, reply.extents, values)
        for node in reply.nodes:
            for task in transfer.split(node.slot, 12_000) if node.slot in transfer.nodes() else ():
                self._world.sleep(self._world.latency())
                segment = self._cluster.reach(self._host, node.segment_id)
                task.finish(bool(segment) and self._move(task, is_put, segment))
        transfer.seal()
        return SimpleNamespace(results=lambda: np.frombuffer(transfer.results(), np.uint8))

    def _move(self, task, is_put, segment):
        staging, memory = np.empty(task.staging_bytes, np.uint8), segment.storage.memory
        pieces = task.plan(staging.ctypes.data, memory.ctypes.data)
        end = memory.ctypes.data + len(memory)
        assert all(at + size <= end for _, at, size in pieces)

        def copy(*kept_alive):
            for ours, theirs, size in pieces:
                ctypes.memmove(*((theirs, ours) if is_put else (ours, theirs)), size)

        if is_put and self._world.mishap("late write", 0.05):
            self._world.after(self._world.rng.uniform(0, 8), copy, staging, memory)
            return False
        copy()
        if not is_put:
            task.scatter(staging.ctypes.data)
            self._world.counts["disk reads"] += segment.is_disk
        return True
