"""Hosts as network namespaces, cabled to a bridge in this process's own."""

import subprocess

_NOBODY = "02:00:00:00:00:00"


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Network:
    def __init__(self, hosts):
        self.addresses = {host: f"192.0.2.{number}" for number, host in enumerate(hosts, 1)}
        _ip("link add switch up type bridge")
        _ip("address add 192.0.2.254/24 dev switch")
        for host, address in self.addresses.items():
            _ip(f"netns add {host}")
            _ip(f"link add name {host} master switch up type veth peer name cable netns {host}")
            _ip(f"-n {host} address add {address}/24 dev cable")
            _ip(f"-n {host} link set cable up")
            _ip(f"-n {host} link set lo up")

    def unplug(self, host):
        """Senders soon get errors."""
        _ip(f"link set dev {host} down")

    def plug(self, host):
        _ip(f"link set dev {host} up")

    def cut(self, host, peer):
        """Packets from the host to the peer vanish, and nobody is told."""
        self._route(host, peer, f"lladdr {_NOBODY} nud permanent")

    def mend(self, host, peer):
        self._route(host, peer, "nud none")

    def _route(self, host, peer, how):
        _ip(f"-n {host} neighbour replace {self.addresses[peer]} dev cable {how}")
