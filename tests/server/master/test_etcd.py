"""A master's use of a real etcd: logins, TLS, readiness, and the term of a stuck or busy leader."""

import base64
import contextlib
import json
import signal
import sys
import time
from pathlib import Path

import pytest
import trustme
from support.daemon_logs import LoggedDaemons, http_get
from support.etcd import EtcdServer
from support.pool import free_port, wait_until

from kvpool_client._common.config.tls import Tls
from kvpool_server.master.leader.election import STUCK_AFTER_S

slow = pytest.mark.slow
PASSWORD = "'p4ss w@rd'"
LEADS = "this master leads"
# A master whose loop, at SIGUSR1, stays in one callback: first handling messages, then not.
BUSY_THEN_STUCK = f"""
import asyncio, signal, sys, time
from kvpool_server.cli import main
from kvpool_server.master.leader.term import LeaderTerm

def hog(term):
    for _ in range({round(10 * (STUCK_AFTER_S + 1))}):
        time.sleep(0.1)
        term.check_held()
    print("no longer busy", flush=True)
    time.sleep(60)

async def run(term, run=LeaderTerm.run):
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, hog, term)
    print("can be hogged", flush=True)
    await run(term)

LeaderTerm.run = run
main(sys.argv[1:])
"""


@pytest.fixture
def start_master(tmp_path):
    with LoggedDaemons(tmp_path) as daemons:

        def start(*flags, **options):
            http = f"127.0.0.1:{free_port()}"
            addresses = ("--listen", "127.0.0.1:0", "--metrics-listen", http)
            master = daemons.start("master", *addresses, *flags, **options)
            master.readiness = lambda: http_get(http, "/readyz")
            master.health = lambda: http_get(http, "/healthz")
            return master

        yield start


@pytest.fixture
def start_etcd(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            quick = ("--heartbeat-interval=10", "--election-timeout=100")
            etcd = EtcdServer(tmp_path / "etcd", flags=[*quick, *flags], **options)
            stack.callback(etcd.kill)
            return etcd

        yield start


def turn_on_authentication(etcd):
    etcd.post("auth/role/add", name="kvpool")
    key = base64.b64encode(b"/kvpool/leader").decode()
    etcd.post("auth/role/grant", name="kvpool", perm={"permType": "READWRITE", "key": key})
    for user in ("root", "kvpool"):
        etcd.post("auth/user/add", name=user, password=PASSWORD)
        etcd.post("auth/user/grant", user=user, role=user)
    etcd.post("auth/enable")


@slow
def test_a_master_logs_in_again_after_etcd_restarts_and_is_unready_meanwhile(
    start_etcd, start_master, tmp_path
):
    etcd = start_etcd("--bcrypt-cost=4")
    turn_on_authentication(etcd)
    (file := tmp_path / "password").write_text("wrong\n")
    flags = ("--etcd", f"etcd://{etcd.address}")
    anonymous = start_master(*flags)
    master = start_master(*flags, "--etcd-user=kvpool", "--etcd-password-file", file)
    for daemon, fix in ((anonymous, "Give --etcd-user"), (master, "Correct --etcd-user")):
        daemon.wait_for("listens on")
        code, page = daemon.readiness()
        assert code == 503 and fix in page and fix in daemon.log()
        assert daemon.health()[0] == 200

    file.write_bytes(PASSWORD.encode() + b"\r\n")
    master.wait_for(LEADS)
    assert master.readiness()[0] == 200
    etcd.kill()  # Its tokens do not outlast this.
    wait_until(lambda: master.readiness()[0] == 503)
    assert etcd.address in master.readiness()[1]
    etcd.start()
    wait_until(lambda: master.log().count(LEADS) == 2)
    assert master.readiness()[0] == 200 and "p4ss" not in master.log()


@slow
def test_a_leader_keeps_its_term_when_its_tokens_expire(start_etcd, start_master, tmp_path):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem
    key.write_to_path(tmp_path / "jwt.key")
    token = f"--auth-token=jwt,priv-key={tmp_path / 'jwt.key'},sign-method=RS256,ttl=1s"
    etcd = start_etcd("--bcrypt-cost=4", token)
    turn_on_authentication(etcd)
    master = start_master(
        "--etcd", etcd.address, "--etcd-user=kvpool", KVPOOL_ETCD_PASSWORD=PASSWORD
    )
    master.wait_for(LEADS)
    time.sleep(2.5)
    assert "WARNING" not in master.log() and master.readiness()[0] == 200
    assert "p4ss" not in Path(f"/proc/{master.process.pid}/cmdline").read_text()


@slow
def test_etcd_works_with_its_own_tls_files_a_login_and_no_gateway(
    start_etcd, start_master, tmp_path
):
    ca = trustme.CA()
    issued = ca.issue_cert("127.0.0.1", common_name="no user of etcd")
    tls = Tls(*(str(tmp_path / name) for name in ("ca.pem", "cert.pem", "key.pem")))
    for blob, path in zip(
        (ca.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem),
        vars(tls).values(),
        strict=True,
    ):
        blob.write_to_path(path)
    first = start_etcd("--bcrypt-cost=4")
    turn_on_authentication(first)
    first.process.terminate()
    first.process.wait()
    etcd = start_etcd("--enable-grpc-gateway=false", peer=first.peer, tls=tls)
    plain = start_master("--etcd", etcd.address)
    files = [f"--etcd-tls-{name}={path}" for name, path in vars(tls).items()]
    master = start_master(
        "--etcd", etcd.address, "--etcd-user=kvpool", *files, KVPOOL_ETCD_PASSWORD=PASSWORD
    )
    master.wait_for(LEADS)
    assert "tls_ca" not in master.wait_for("kv-transfer-config")  # The pool itself has no TLS.
    plain.wait_for("listens on")
    assert plain.readiness()[0] == 503 and "--etcd-tls-ca" in plain.readiness()[1]


@slow
def test_a_busy_leader_keeps_its_term_and_a_stuck_one_gives_it_up(start_etcd, start_master):
    flags = ("--etcd", start_etcd().address)
    leader = start_master(*flags, program=[sys.executable, "-c", BUSY_THEN_STUCK])
    leader.wait_for("can be hogged")
    standby = start_master(*flags)
    leader.process.send_signal(signal.SIGUSR1)
    leader.wait_for("no longer busy")
    assert LEADS not in standby.log()
    standby.wait_for(LEADS)
    assert "stuck" in leader.log()


def test_config_check_never_shows_the_password(config_check, monkeypatch):
    monkeypatch.setenv("KVPOOL_ETCD_PASSWORD", PASSWORD)
    shown = config_check("--etcd=a:1", "--etcd-user=kvpool")
    assert shown["etcd_password"] == "(hidden)" and "p4ss" not in json.dumps(shown)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--etcd=https://kvpool:p4ss@a:1"], "--etcd-password-file"),
        (["--etcd=a:1", "--etcd-user=kvpool:p4ss"], "name alone"),
        (["--etcd=a:1", "--etcd-user=kvpool"], "KVPOOL_ETCD_PASSWORD"),
        (["--etcd=a:1", "--etcd-user=a", "--etcd-password-file=/dev/null"], "it is empty"),
        (["--etcd=a:1", "--etcd-tls-ca=/missing.pem"], "missing.pem"),
        (["--etcd=redis://a:1"], "Write HOST:PORT"),
        (["--etcd-user=kvpool"], "no endpoint"),
    ],
)
def test_a_mistake_in_the_etcd_settings_is_named_without_the_password(refusal, flags, words):
    error = refusal("config", "check", *flags)
    assert words in error and "p4ss" not in error
