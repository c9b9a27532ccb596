"""Starts real etcd servers on loopback, for the tests of leader election."""

import shutil
import subprocess

import pytest

from kvpool_client._common.config.tls import Tls
from kvpool_server.master.leader.etcd import Etcd, EtcdError
from support.pool import free_port, wait_until


class EtcdServer:
    """One etcd process, which a test can kill and start again."""

    def __init__(self, folder, peer=None, peers=None):
        """`peer` is its own peer URL. Given a cluster's `peers`, it does not wait for them."""
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed; Debian has it as etcd-server")
        self.address = f"127.0.0.1:{free_port()}"
        clients = f"http://{self.address}"
        peer = peer or _new_peer()
        self._command = [
            *("etcd", "--name", peer[-5:], "--data-dir", folder, "--unsafe-no-fsync"),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", ",".join(f"{x[-5:]}={x}" for x in peers or [peer])),
        ]
        self.start(waits=not peers)

    def start(self, waits=True):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        if waits:
            wait_until(self.answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def answers(self):
        """Returns whether it serves a request."""
        try:
            return Etcd(self.address, Tls()).lease_of("/nothing") is None
        except EtcdError:
            assert self.process.poll() is None, "etcd ended"
            return False

    def leads(self):
        """Returns whether it is the leader of its etcd cluster."""
        status = Etcd(self.address, Tls())._call("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]


def three_members(folder):
    """Starts an etcd cluster of three, without waiting for it to elect a leader."""
    peers = [_new_peer() for _ in range(3)]
    return [EtcdServer(folder / str(i), peer, peers) for i, peer in enumerate(peers)]


def _new_peer():
    return f"http://127.0.0.1:{free_port()}"
