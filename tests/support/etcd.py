"""Starts real etcd servers on loopback, for the tests of leader election."""

import json
import shutil
import subprocess

import pytest

from kvpool_client._common.config.settings import MasterSettings
from kvpool_client._common.config.tls import Tls
from kvpool_server.master.leader.etcd import Etcd, EtcdError
from kvpool_server.master.leader.etcd_access import endpoints_of
from support.direct_http import open_url
from support.pool import free_port, wait_until


def etcd_client(endpoints, **settings):
    return Etcd(endpoints_of(MasterSettings(etcd=endpoints, **settings), Tls()))


class EtcdServer:
    """One etcd process, which a test can kill and start again."""

    def __init__(self, folder, peer=None, peers=None, flags=(), tls=None):
        """`peer` is its own peer URL. Given a cluster's `peers`, it does not wait for them.

        With `tls`, it admits only certificates of that CA, and has the same one itself.
        """
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed; Debian has it as etcd-server")
        self.address = f"127.0.0.1:{free_port()}"
        clients = f"http{'s' if tls else ''}://{self.address}"
        self.peer = peer = peer or _new_peer()
        self._command = [
            *("etcd", "--name", peer[-5:], "--data-dir", folder, "--unsafe-no-fsync", *flags),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", ",".join(f"{x[-5:]}={x}" for x in peers or [peer])),
        ]
        files = {}
        if tls:
            self._command += ["--client-cert-auth", "--trusted-ca-file", tls.ca]
            self._command += ["--cert-file", tls.cert, "--key-file", tls.key]
            files = {f"etcd_tls_{name}": path for name, path in vars(tls).items()}
        self._client = etcd_client(clients, **files)
        self.start(waits=not peers)

    def start(self, waits=True):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        if waits:
            wait_until(self.answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def answers(self):
        """Returns whether it serves a request, or asks for a login."""
        try:
            return self._client.lease_of("/nothing") is None
        except EtcdError as error:
            assert self.process.poll() is None, "etcd ended"
            return "user name is empty" in str(error) or "permission denied" in str(error)
        finally:
            self._client.close()

    def post(self, path, **request):
        """Makes a call through its JSON gateway."""
        url = f"http://{self.address}/v3/{path}"
        with open_url(url, json.dumps(request).encode(), timeout=10) as response:
            return json.load(response)

    def leads(self):
        """Returns whether it is the leader of its etcd cluster."""
        status = self.post("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]


def three_members(folder):
    """Starts an etcd cluster of three, without waiting for it to elect a leader."""
    peers = [_new_peer() for _ in range(3)]
    return [EtcdServer(folder / str(i), peer, peers) for i, peer in enumerate(peers)]


def _new_peer():
    return f"http://127.0.0.1:{free_port()}"
