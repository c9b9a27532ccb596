"""A simulated agent: a real Agent and MasterClient, over the simulated network."""

import ctypes
import functools
from types import SimpleNamespace
from unittest import mock

import grpc
import numpy as np

from kvpool_client import Agent
from kvpool_client._agent import agent as _agent
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.rpc.streams import StreamEnded
from kvpool_client._native import Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.troubles import TroubleLog
from system.simulation.master import TENANT
from system.simulation.world import connect


class HostSettings(Settings):
    """Settings in which `socket_dir` holds the name of the agent's simulated host."""

    def local_socket(self, socket_path):
        return socket_path if socket_path == self.socket_dir else None


def patches(cluster):
    """Patches that replace an agent's sockets, threads and clock with the simulation's."""
    return [
        mock.patch.object(_agent, "Settings", HostSettings),
        mock.patch.object(_agent, "TransferManager", functools.partial(Transfers, cluster)),
        mock.patch.object(_agent, "Upkeep", functools.partial(Upkeep, cluster)),
        mock.patch.object(
            _agent,
            "MasterClient",
            functools.partial(
                MasterClient,
                connect=functools.partial(Session, cluster),
                clock=cluster.world.monotonic,
            ),
        ),
    ]


def tenant_of(namespace):
    """Two namespaces belong to a tenant, which may have a quota."""
    return TENANT if namespace in ("two", "tagged") else None


def make_agent(host, namespace):
    return Agent("master:1", namespace, socket_dir=host, tenant_id=tenant_of(namespace))


class Session:
    """A replacement for the agent's connection to a master. It sends functions of the core."""

    def __init__(self, cluster, address, settings):
        self._world, self._oracle = cluster.world, cluster.oracle
        self.master = cluster.any_master()
        self.address = address
        self.nodes_version = None
        self._stream_id = next(self.master.stream_ids)
        self._replies = []
        ends = (self._reach_master, self._replies.append)
        self._to_master, self._to_agent = connect(self._world, settings.socket_dir, *ends)
        self.located_at = None
        self.has_answered = True

    def call(self, method, request, deadline):
        return self._ask(lambda core: core.hello(request), deadline)

    def exchange(self, batch, deadline):
        def handle(core):
            if batch.requests and batch.requests[0].HasField("locate"):
                self.located_at = self._world.now
            for request in batch.requests:
                self._oracle.on_request(request)
            repeats = 2 if self._world.inject("repeated", 0.03) else 1
            replies = [self.master.exchange(batch, self._stream_id) for _ in range(repeats)]
            return self._world.rng.choice(replies)

        return self._ask(handle, deadline)

    def close(self):
        self._to_master.send(None)

    def _ask(self, handle, deadline):
        """Have the master run `handle(core)`, and wait for the result."""
        self._to_master.send(handle)
        if not self._world.wait_for(lambda: self._replies, deadline) or not self._replies[0]:
            raise StreamEnded(grpc.StatusCode.UNAVAILABLE, "no answer")
        return self._replies.pop()

    def _reach_master(self, handle):
        if not self.master.is_running:
            return self._to_agent.send(None)
        if handle:
            self._to_agent.send(handle(self.master.core))
        else:
            self.master.core.table.abandon_writer(self._stream_id)
        self.master.notify()


class Upkeep:
    """A replacement for the agent's background threads. Its probes look at the world directly."""

    def __init__(self, cluster, settings, master, transfers):
        self._cluster, self._world, self._host = cluster, cluster.world, settings.socket_dir
        self._master, self._troubles = master, transfers.troubles
        self._troubles.on_change = functools.partial(setattr, master, "troubles")
        transfers.master = master
        self.close = master.close
        self._world.after(0.5, self._run)

    def _run(self):
        world, troubles = self._world, self._troubles
        for node, _ in troubles.troubled():
            if self._cluster.reach(self._host, node.segment_id) and not world.slow_hosts[node.host]:
                troubles.clear(node)
                troubles.on_success(node)
        healthy = troubles.take_healthy()
        if (healthy or troubles.message is not None) and world.connects(self._host, "master"):
            report = pb.ReportRequest(troubles=troubles.message, healthy_segments=healthy)
            report.client_id = self._master._client_id
            self._cluster.masters[-1].core.doubts.on_report(report, self._host)
        world.after(0.5, self._run)


class Transfers:
    """A replacement for the data plane. As with the Transfer Engine, a write cannot be recalled."""

    def __init__(self, cluster, settings):
        self._cluster, self._world, self._host = cluster, cluster.world, settings.socket_dir
        self.troubles = TroubleLog()
        self.located = None  # The master that answered the last locate, and when it did.

    def start(self, request, reply, values):
        session = self.master._masters.connection
        self.located = (session.master, session.located_at)
        is_put = request.HasField("reserve")
        seed = int.from_bytes(request.namespace_id[:8], "little")
        transfer = Transfer(is_put, seed, request.keys, reply.tickets, reply.extents, values)
        steps = self._steps(transfer, reply.nodes)
        due_at = self._world.now

        def wait(timeout_s):
            nonlocal due_at
            deadline = self._world.now + timeout_s
            while due_at <= deadline:
                self._world.sleep(max(0, due_at - self._world.now))
                if (seconds := next(steps, None)) is None:
                    return True
                due_at = self._world.now + seconds
            self._world.sleep(deadline - self._world.now)
            return False

        return SimpleNamespace(
            wait=wait, results=lambda: np.frombuffer(transfer.results(), np.uint8)
        )

    def _steps(self, transfer, nodes):
        """Moves the tasks one by one. Before each, it yields the time that the task takes."""
        for node in nodes:
            if node.slot not in transfer.nodes():
                continue
            for task in transfer.split(node.slot, 12_000):
                yield self._world.latency(self._host, node.host)
                segment = self._cluster.find(node.segment_id)
                is_reached = segment and self._world.carries(self._host, segment.host)
                is_answered = is_reached and self._world.carries(segment.host, self._host)
                # A put's bytes arrive even if the answer cannot come back.
                may_move = is_reached if transfer.is_put else is_answered
                is_moved = bool(may_move and self._move(task, transfer.is_put, segment))
                task.finish(is_moved and is_answered)
                self._note_health(node, is_answered)
        transfer.seal()

    def _note_health(self, node, is_answered):
        if not is_answered:
            self.troubles.on_failure(node)
        elif node.host != self._host and self._world.slow_hosts[node.host]:
            self.troubles.mark(node, "slow")
        elif node.host != self._host:
            self.troubles.on_success(node)

    def _move(self, task, is_put, segment):
        staging, memory = np.empty(task.staging_bytes, np.uint8), segment.storage.memory
        pieces = task.plan(staging.ctypes.data, memory.ctypes.data)
        end = memory.ctypes.data + len(memory)
        assert all(at + size <= end for _, at, size in pieces)

        def copy(*kept_alive):
            for ours, theirs, size in pieces:
                target, source = (theirs, ours) if is_put else (ours, theirs)
                ctypes.memmove(target, source, size)

        if is_put and self._world.inject("late write", 0.05):
            self._world.after(self._world.rng.uniform(0, 8), copy, staging, memory)
            return False
        copy()
        if not is_put:
            task.scatter(staging.ctypes.data)
            if segment.is_disk:
                self._world.counts["disk reads"] += 1
        return True
