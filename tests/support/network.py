"""Simulates hosts as network namespaces, joined by a bridge in this process's own namespace."""

import ctypes
import subprocess
from pathlib import Path

SWITCH = "192.0.2.254"  # This namespace's own address, on the bridge.
_CLONE_NEWNET = 0x40000000
_UNUSED_MAC = "02:00:00:00:00:00"
_SLOW_LINK = "tbf rate 64mbit burst 128kb latency 50ms"


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def _tc(command):
    subprocess.run(["tc", *command.split()], check=True)


def enter(host):
    """Moves this thread to a host, and with it the threads that it starts later."""
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class Network:
    """The hosts' network. A host can be unplugged or slowed, and one direction of a link cut."""

    def __init__(self, hosts):
        self.addresses = {host: f"192.0.2.{number}" for number, host in enumerate(hosts, 1)}
        _ip("link add switch up type bridge")
        _ip(f"address add {SWITCH}/24 dev switch")
        for host, address in self.addresses.items():
            _ip(f"netns add {host}")
            _ip(f"link add name {host} master switch up type veth peer name cable netns {host}")
            _ip(f"-n {host} address add {address}/24 dev cable")
            _ip(f"-n {host} link set cable up")
            _ip(f"-n {host} link set lo up")

    def carried_bytes(self):
        """The bytes of all packets so far, with their headers. Each packet counts once."""
        rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
        counters = {name.rstrip(":"): numbers for name, *numbers in rows}
        received, sent = 0, 8  # Columns. What a port of the bridge receives, its host has sent.
        from_hosts = sum(int(counters[host][received]) for host in self.addresses)
        return from_hosts + int(counters["switch"][sent])

    def unplug(self, host):
        """Takes the host's link down, so that senders soon get errors."""
        _ip(f"link set dev {host} down")

    def plug(self, host):
        _ip(f"link set dev {host} up")

    def slow_down(self, host):
        _tc(f"qdisc add dev {host} root {_SLOW_LINK}")
        _tc(f"-n {host} qdisc add dev cable root {_SLOW_LINK}")

    def speed_up(self, host):
        _tc(f"qdisc del dev {host} root")
        _tc(f"-n {host} qdisc del dev cable root")

    def cut(self, host, peer):
        """Drops the packets from the host to the peer silently."""
        self._route(host, peer, f"lladdr {_UNUSED_MAC} nud permanent")

    def restore(self, host, peer):
        self._route(host, peer, "nud none")

    def _route(self, host, peer, how):
        _ip(f"-n {host} neighbour replace {self.addresses[peer]} dev cable {how}")
