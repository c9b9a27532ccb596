"""Tests the compose file and the systemd units: their tools read them, and their commands run."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.pool import wait_until
from support.sandbox import GATEWAY, need, output, round_trip

from kvpool_client._common.config.settings import SCHEMA

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS = [DEPLOY / f"systemd/kvpool-{name}.service" for name in ("master", "node")]
ENGINES_GID = 4242  # The group that may open the node's socket.


@pytest.fixture(scope="module")
def services():
    need("docker-compose")
    command = ["docker-compose", "-f", DEPLOY / "compose/compose.yaml", "config", "--format=json"]
    document = output("env", "SEGMENT_SIZE=8MB", f"SOCKET_GROUP={ENGINES_GID}", *command)
    return json.loads(document)["services"]


def test_the_files_that_compose_mounts_and_builds_exist(services):
    mounts = [mount for name in ("prometheus", "grafana") for mount in services[name]["volumes"]]
    paths = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    paths.append(Path(services["master"]["build"]["context"], "deploy/Dockerfile"))
    assert len(paths) == 6 and [path for path in paths if not path.is_file()] == []


def test_the_compose_services_give_their_group_shared_memory(services, host):
    image_user = re.search(r"^USER (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]

    def command(service, words):
        container = host.container()
        for mount in service.get("volumes", ()):
            if "source" in mount:  # The other is a volume for /tmp, which this host has anyway.
                host.shell(f"mkdir -p {mount['source']}")
                container.bind(mount["source"], mount["target"])
        user, group = service.get("user", image_user).split(":")
        groups = [group, *service.get("group_add", ())]
        return container.command(words, user, groups, service.get("cap_add", ()))

    master, folder, node = (services[name] for name in ("master", "socket-folder", "node"))
    output(*command(folder, folder["entrypoint"] + folder["command"]))
    processes = [host.start(command(s, ["kvpool", *s["command"]])) for s in (node, master)]
    for service in (node, master):
        check = command(service, service["healthcheck"]["test"][1:])
        wait_until(lambda c=check: subprocess.run(c, capture_output=True).returncode == 0, 60)

    assert output(*host.command(round_trip(), 1000, [ENGINES_GID])).split() == ["STORED", "shm"]
    assert output(*host.command(round_trip(), 1000, [1000])).split() == ["PRESENT", "tcp"]
    for process in processes:
        process.terminate()
        assert process.wait(30) == 0


def test_systemd_accepts_the_units(tmp_path):
    need("systemd-analyze", "systemd-sysusers")
    for unit in UNITS:  # It looks for the program too.
        text = unit.read_text().replace("/opt/kvpool/bin/kvpool", sys.executable)
        (tmp_path / unit.name).write_text(text)
    command = ["systemd-analyze", "verify", *(tmp_path / unit.name for unit in UNITS)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0 and "kvpool" not in ran.stderr, ran.stderr
    output("systemd-sysusers", "--dry-run", f"--root={tmp_path}", DEPLOY / "systemd/sysusers.conf")


def test_the_masters_unit_reads_a_file_with_each_setting_for_etcd():
    assert "/etc/kvpool-etcd.env" in (DEPLOY / "systemd/kvpool-master.service").read_text()
    text = (DEPLOY / "systemd/kvpool-etcd.env").read_text()
    names = {name.lower() for name in re.findall(r"^#KVPOOL_(\w+)=", text, re.MULTILINE)}
    assert names == {n for n in SCHEMA if n.startswith("etcd")} - {"etcd_key", "etcd_password"}


def test_the_units_run_with_every_line_of_the_environment_file(host, tmp_path):
    text = (DEPLOY / "systemd/kvpool.env").read_text()
    settings = dict(re.findall(r"^#?(KVPOOL_\w+)=(.*)", text, re.MULTILINE))
    settings |= {"KVPOOL_SEGMENT_SIZE": "8MB", "KVPOOL_DISK_SIZE": "16MB"}
    (tmp_path / "group").write_text(f"kvpool:x:{ENGINES_GID}:\n")
    host.shell(f"mount --bind {shlex.quote(str(tmp_path))}/group /etc/group")
    host.name(GATEWAY, "pool.example node-1.example")

    processes = []
    for path in reversed(UNITS):
        unit = dict(re.findall(r"^(\w+)=(.*)", path.read_text(), re.MULTILINE))
        for key, parent in (("RuntimeDirectory", "/run"), ("StateDirectory", "/var/lib")):
            if key in unit:
                host.shell(f"install -d -o 999 -g {ENGINES_GID} {parent}/{unit[key]}")
        env = dict(word.split("=") for word in unit.get("Environment", "").split()) | settings
        words = unit["ExecStart"].removeprefix("/opt/kvpool/bin/").split()
        processes.append(host.start(host.command(words, 999, [ENGINES_GID], env=env)))
    wait_until(lambda: host.get(settings["KVPOOL_HEALTH_LISTEN"], "/readyz") == 200, 60)

    assert output(*host.command(round_trip(), 1000, [ENGINES_GID])).split() == ["STORED", "shm"]
    for process in processes:
        process.terminate()
        assert process.wait(30) == 0
    assert host.shell("ls /var/lib/kvpool /dev/shm/kvpool").count(".blocks") == 2
