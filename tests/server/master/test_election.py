"""Leader election, against a real etcd of three members."""

import contextlib
import signal

import pytest
from support.etcd import etcd_client, three_members
from support.pool import wait_until

from kvpool_server.master.leader.election import Election

pytestmark = pytest.mark.slow


@pytest.fixture
def members(tmp_path):
    """The members of a running etcd, with its own leader last."""
    members = three_members(tmp_path)
    try:
        wait_until(lambda: all(member.answers() for member in members))
        yield sorted(members, key=lambda member: member.leads())
    finally:
        for member in members:
            member.kill()


def test_a_term_that_ends_while_etcd_elects_does_not_wait_out_its_etcd_lease(members):
    follower, other, leader = members
    etcd = etcd_client(f"{follower.address},{leader.address},{other.address}")
    follower.process.send_signal(signal.SIGSTOP)
    with contextlib.closing(Election(etcd, "/leader", "a", ttl_s=600)) as master:

        def current_term():
            master.note_progress()
            return master.term

        term = wait_until(current_term)
        follower.process.send_signal(signal.SIGCONT)

        leader.kill()
        master.observe_term(term + 1)
        assert wait_until(current_term) > term + 1
