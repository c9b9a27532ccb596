"""Imitates a container runtime with real Linux namespaces, users and mounts.

It uses this machine's files. Nothing in it can reach the real network, and its /run, /var/lib and
/dev/shm are its own.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.pool import KVPOOL

GATEWAY = "192.0.2.1"
_PRIVATE = ("/run/", "/var/lib/", "/dev/shm/")
# What a container's image would hold. A volume at /tmp must not hide a checkout that is there.
_IMAGE_FOLDERS = (Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix))
_PROGRAMS = {"kvpool": KVPOOL, "python3": [sys.executable]}
_GET = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=5)
connection.request("GET", sys.argv[2])
print(connection.getresponse().status)
"""


def need(*tools):
    """Skips the test unless these programs are installed."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} is not installed; .ci/run shows how to")


def need_library(name):
    """Skips the test unless this shared library loads."""
    try:
        ctypes.CDLL(name)
    except OSError:
        pytest.skip(f"{name} is not installed; .ci/run shows how to")


def output(*command, **options):
    """Runs a command that must succeed, and returns its standard output."""
    command = [*map(str, command)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


class Sandbox:
    """A set of Linux namespaces, made by `unshare` within those of `parent`."""

    def __init__(self, processes, kinds, parent=None):
        self._processes = processes
        command = [*(parent._enter if parent else ()), "unshare", *kinds, "sh", "-c", "echo; cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes.append(holder)
        assert holder.stdout.readline()
        self.pid = holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--mount"]

    def shell(self, script):
        return output(*self._enter, "sh", "-ec", script)

    def bind(self, source, target, read_only=False):
        for folder in _IMAGE_FOLDERS:
            if folder.is_relative_to(target):
                self._mount(folder, source / folder.relative_to(target))
        self._mount(source, target, "-r" if read_only else "")

    def _mount(self, source, target, flag=""):
        source, target = shlex.quote(str(source)), shlex.quote(str(target))
        self.shell(f"mkdir -p {target}; mount --rbind {flag} {source} {target}")

    def command(self, words, user=0, groups=(0,), capabilities=(), env=None):
        """Wraps `words` to run in the sandbox as `user`. The first group is the primary one."""
        # It may read any file, since Python may be in root's home. Writes are checked as usual.
        kept = "".join(f",+{name.lower()}" for name in ("dac_read_search", *capabilities))
        return [
            *(*self._enter, "setpriv", f"--reuid={user}", f"--regid={groups[0]}"),
            f"--groups={','.join(map(str, groups))}",
            *(f"--{kind}=-all{kept}" for kind in ("bounding-set", "inh-caps", "ambient-caps")),
            *("env", "-i", f"PATH={os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE=1"),
            *(f"{name}={value}" for name, value in (env or {}).items()),
            *_PROGRAMS.get(words[0], words[:1]),
            *words[1:],
        ]

    def start(self, command):
        self._processes.append(subprocess.Popen(command))
        return self._processes[-1]

    def get(self, address, path):
        """Makes an HTTP GET from inside, and returns its status, or None if nothing answers."""
        command = [*self._enter, sys.executable, "-IS", "-c", _GET, address, path]
        answer = subprocess.run(command, capture_output=True).stdout
        return int(answer) if answer else None


class Host(Sandbox):
    """A sandbox that stands for one machine, with a bridge that its pods are attached to."""

    def __init__(self, folder):
        need("ip", "nsenter", "setpriv", "unshare")
        if os.getuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
            pytest.skip("it takes root to make namespaces")
        if __file__.startswith(_PRIVATE) or sys.prefix.startswith(_PRIVATE):
            pytest.skip(f"the sandbox would hide this checkout, which is in one of {_PRIVATE}")
        super().__init__([], ["--net", "--mount"])
        self._hosts = folder / "hosts"
        self._pod_count = 0
        self._hosts.write_text("127.0.0.1 localhost\n")
        self.shell(f"""
            for folder in {" ".join(_PRIVATE)}; do mount -t tmpfs -o mode=755 tmpfs $folder; done
            chmod 1777 /dev/shm
            mount --bind {shlex.quote(str(self._hosts))} /etc/hosts
            ip link set lo up
            ip link add name br0 up type bridge
            ip address add {GATEWAY}/24 dev br0
        """)

    def container(self):
        """Returns a sandbox that shares the host's network."""
        return Sandbox(self._processes, ["--mount"], self)

    def pod(self):
        """Returns a sandbox with a network address of its own."""
        self._pod_count += 1
        pod = Sandbox(self._processes, ["--net", "--mount"], self)
        link = f"veth{self._pod_count}"
        pod.address = f"192.0.2.{self._pod_count + 1}"
        self.shell(f"""
            ip link add name {link} type veth peer name eth0 netns {pod.pid}
            ip link set {link} master br0 up
        """)
        pod.shell(f"""
            ip link set lo up
            ip link set eth0 up
            ip address add {pod.address}/24 dev eth0
        """)
        return pod

    def name(self, address, name):
        """Adds a host name to the sandbox's /etc/hosts."""
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address} {name}\n")

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            process.communicate()


def round_trip(**settings):
    """Returns a command that puts and gets a block, and prints the outcome and the transports."""
    program = f"""
from kvpool_client import Agent
with Agent(namespace="sandbox", timeout_s=20, **{settings!r}) as agent:
    [outcome], back = agent.put(["key"], [b"value"]), bytearray(5)
    assert agent.get(["key"], [back]) == [True] and back == b"value"
    print(outcome.name, *agent.paths.values())
"""
    return ["python3", "-c", program]
