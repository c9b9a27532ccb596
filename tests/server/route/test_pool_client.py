"""Tests the router's asyncio calls against real masters: threads, failover, TLS and errors."""

import asyncio
import contextlib
import logging
import os
import time

import pytest
import trustme
from support.pool import free_port

from kvpool_client import ConfigError, PoolUnavailable
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.aio_master_client import AioMasterClient
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.route.pool_client import PoolClient

pytestmark = pytest.mark.slow

SCORE = pb.ScoreRequest()


def run_with(client_type, settings, scenario):
    """Run `scenario(client)` on a new event loop, and close the client."""

    async def main():
        client = client_type(settings)
        try:
            return await asyncio.wait_for(scenario(client), 60)
        finally:
            await client.close()

    return asyncio.run(main())


def send_dump_reports(master, request_ids):
    reports = [pb.DumpReport(request_id=id_, finished=True, hash_bytes=32) for id_ in request_ids]
    with contextlib.closing(MasterClient(Settings(master.address, timeout_s=20))) as client:
        client.exchange([], reports)


def test_waiting_calls_add_no_threads_and_do_not_delay_a_score(pool, namespace):
    request_ids = [f"{namespace}-{number}" for number in range(1500)]

    async def scenario(client):
        assert await client.score(SCORE) is not None
        num_threads = len(os.listdir("/proc/self/task"))
        waits = [asyncio.create_task(client.dump_report(id_)) for id_ in request_ids]
        await asyncio.sleep(0.5)
        assert await client.score(SCORE) is not None
        assert not any(wait.done() for wait in waits)
        # gRPC's own native pool may grow a little.
        assert len(os.listdir("/proc/self/task")) <= num_threads + 8
        send_dump_reports(pool, request_ids)
        reports = await asyncio.gather(*waits)
        assert [report.sequences[0].request_id for report in reports] == request_ids

    run_with(PoolClient, Settings(pool.address, timeout_s=20), scenario)


def test_calls_move_past_a_dead_master_and_a_frozen_one(cluster, pool):
    frozen = cluster.master()
    frozen.freeze()
    masters = f"127.0.0.1:{free_port()},{frozen.address},{pool.address}"

    async def scenario(client):
        return await asyncio.gather(*(client.score(SCORE) for _ in range(20)))

    replies = run_with(AioMasterClient, Settings(masters, timeout_s=3), scenario)
    assert replies == [pb.ScoreReply()] * 20


def test_a_frozen_master_fails_every_waiting_call_and_serves_again_later(cluster):
    master = cluster.master()

    async def scenario(client):
        await client.score(SCORE)
        request = pb.GetDumpReportRequest(request_id="unknown", wait_ms=600_000)
        waiting = asyncio.create_task(client.get_dump_report(request))
        master.freeze()
        started_at = time.monotonic()
        with pytest.raises(PoolUnavailable, match="no kvpool master answers"):
            await client.score(SCORE)
        # The failed score closed the channel. That must not look like a cancellation of this task.
        with pytest.raises(PoolUnavailable):
            await waiting
        assert time.monotonic() - started_at < 10
        master.thaw()
        await client.score(SCORE)
        master.kill()
        master.start()
        await client.score(SCORE)

    run_with(AioMasterClient, Settings(master.address, timeout_s=2), scenario)


def test_a_cancelled_call_leaves_the_others_alone(pool, namespace):
    async def scenario(client):
        request = pb.GetDumpReportRequest(request_id=namespace, wait_ms=60_000)
        cancelled, kept = (asyncio.create_task(client.get_dump_report(request)) for _ in range(2))
        await asyncio.sleep(0.2)
        cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        send_dump_reports(pool, [namespace])
        assert (await kept).sequences[0].finished

    run_with(AioMasterClient, Settings(pool.address, timeout_s=20), scenario)


def test_rejected_requests_raise_what_the_blocking_client_raises(pool):
    async def scenario(client):
        with pytest.raises(ConfigError, match="keys of 32 bytes"):
            await client.score(pb.ScoreRequest(keys=bytes(31)))
        with pytest.raises(KeyError):
            await client.get_dump_report(pb.GetDumpReportRequest(request_id="unknown"))
        await client.close()
        with pytest.raises(PoolUnavailable, match="closed"):
            await client.score(SCORE)

    run_with(AioMasterClient, Settings(pool.address, timeout_s=20), scenario)


def test_tls_works_and_an_untrusted_certificate_is_explained(cluster, tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    issued = ca.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    master = cluster.master("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")

    def score_trusting(ca_file):
        settings = Settings(master.address, timeout_s=20, tls_ca=tmp_path / ca_file)
        return run_with(AioMasterClient, settings, lambda client: client.score(SCORE))

    assert score_trusting("ca.pem") == pb.ScoreReply()
    with pytest.raises(PoolUnavailable, match=r"not trusted here.*tls_ca"):
        score_trusting("other.pem")


def test_the_health_check_logs_what_listens_in_place_of_a_master(pool, caplog):
    metrics_address = pool.metrics_url.split("/")[2]

    async def scenario(client):
        monitor = asyncio.create_task(client.monitor_health())
        while client.is_up:
            await asyncio.sleep(0.01)
        monitor.cancel()
        assert await client.dump_report("any") is None

    with caplog.at_level(logging.WARNING):
        run_with(PoolClient, Settings(metrics_address, timeout_s=20), scenario)
    assert f"What listens at {metrics_address} is not a kvpool master" in caplog.text
