"""Starts the pool under test, and injects and undoes each kind of fault."""

import contextlib
import subprocess
import sys

from support.network import Network

from kvpool_client import PoolUnavailable
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_server.commands.support.connection import read_status

from .load import BLOCKS
from .process import Process

MASTERS = ("master-1", "master-2")
WORKERS = ("worker-1", "worker-2", "worker-3")
HOSTS = ("etcd", *MASTERS, *WORKERS)
NODES = {"node-1": "worker-1", "node-2": "worker-2", "node-3": "worker-3", "node-4": "worker-3"}
AGENTS = {"agent-1": "worker-1", "agent-2": "worker-2", "agent-3": "worker-3"}
SEGMENTS = len(NODES) + 2  # Two nodes lend a disk too.
KVPOOL = (sys.executable, "-m", "kvpool_server")


class Cluster:
    """etcd, two masters, four nodes and three agents, spread over six simulated hosts."""

    def __init__(self, folder, protocol, seed, checker):
        self._folder, self._checker = folder, checker
        self._network = Network(HOSTS)
        self.processes = {}
        self._commands = []
        self._flood = None
        addresses = self._network.addresses
        self._masters = ",".join(f"{addresses[name]}:7451" for name in MASTERS)

        etcd = f"http://{addresses['etcd']}:2379"
        urls = ("--listen-client-urls", etcd, "--advertise-client-urls", etcd)
        self._start("etcd", "etcd", "etcd", "--data-dir", "/run/etcd", *urls)
        for name in MASTERS:
            flags = ("--listen", f"{addresses[name]}:7451", "--etcd", etcd, "--admin", "*")
            self._start(name, name, *KVPOOL, "master", *flags)
        extras = {
            "node-1": ("--disk", folder / "data/node-1", "--disk-size", "64MB"),
            "node-2": ("--disk", folder / "data/node-2", "--disk-size", "64MB"),
            "node-3": ("--segment-dir", "/run/node-3"),
            "node-4": ("--protocol", protocol),
        }
        for name, host in NODES.items():
            flags = ("--master", self._masters, "--segment-size", "16MB", *extras[name])
            flags += ("--stop-timeout", "2")
            self._start(name, host, *KVPOOL, "node", *flags, "--socket-dir", f"/run/{host}")
        for name, host in AGENTS.items():
            load = (sys.executable, "-m", "system.chaos.load", self._masters, f"/run/{host}")
            self._start(name, host, *load, f"{seed} {name}", on_line=checker.on_report)
        self.agents = [self.processes[name] for name in AGENTS]

    def begin(self, fault):
        match fault.kind, *fault.target:
            case "kill", name:
                self._kill(self.processes[name])
            case "terminate", name:
                self.processes[name].terminate()
            case "freeze", name:
                self.processes[name].freeze()
            case "unplug", host:
                self._network.unplug(host)
            case "cut", host, peer:
                self._network.cut(host, peer)
            case "block", host:
                for peer in sorted({*WORKERS} - {host}):
                    self._network.cut(peer, host)
            case "slow", host:
                self._network.slow_down(host)
            case "overload", _:
                flood = (sys.executable, "-m", "system.chaos.flood", self._masters)
                self._flood = Process("etcd", flood, self._folder / "flood.out")
            case "drain", host:
                self._drain(host)
            case "purge", _:
                self._purge()

    def end(self, fault):
        match fault.kind, *fault.target:
            case "kill" | "terminate", name:
                self.processes[name].restart()
            case "freeze", name:
                self.processes[name].thaw()
            case "unplug", host:
                self._network.plug(host)
            case "cut", host, peer:
                self._network.restore(host, peer)
            case "block", host:
                for peer in sorted({*WORKERS} - {host}):
                    self._network.restore(peer, host)
            case "slow", host:
                self._network.speed_up(host)
            case "overload", _:
                self._flood.kill()
            case "drain", host:
                self._drain(host, "--undo")

    def end_commands(self):
        """Kills the admin commands that are still running."""
        while self._commands:
            command = self._commands.pop()
            command.kill()
            command.wait()

    def reopen(self, node):
        """Undoes a node's drain again, in case the first try found no master."""
        self._command("drain", node, "--undo").wait()

    def usage(self):
        """Returns what each process uses, by its name.

        A leader has connections that a standby lacks, so it is listed under another name.
        """
        leaders = [m for m in MASTERS if self.status(f"{self._network.addresses[m]}:7451")]
        return {
            f"{name} leading" if name in leaders else name: process.usage()
            for name, process in self.processes.items()
            if name != "etcd"
        }

    def status(self, masters=None):
        """Returns the leader's status document, or None if no leader answers."""
        try:
            with contextlib.closing(MasterClient(Settings(masters or self._masters))) as master:
                return read_status(master)
        except PoolUnavailable:
            return None

    def close(self):
        self.end_commands()
        for process in reversed(self.processes.values()):
            self._kill(process)

    def _drain(self, host, *flags):
        self.end_commands()
        self._command("drain", self._network.addresses[host], *flags)

    def _purge(self):
        """Purges the hottest prompts, which agents are reading and writing at that moment."""
        keys = [f"{prompt} {block}" for prompt in range(8) for block in range(BLOCKS)]
        self._command("purge", "chaos", "--key", *keys)

    def _command(self, *arguments):
        with (self._folder / "commands.log").open("ab") as log:
            command = [*KVPOOL, *arguments, "--master", self._masters]
            self._commands.append(subprocess.Popen(command, stdout=log, stderr=log))
        return self._commands[-1]

    def _kill(self, process):
        process.kill()
        self._checker.end_open_calls(process)

    def _start(self, name, host, *command, on_line=None):
        self.processes[name] = Process(host, command, self._folder / f"{name}.log", on_line)
