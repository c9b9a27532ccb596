"""The slots that the Transfer Engine's gets land in."""

from kvpool_client._transports.staging import Staging


def test_a_slot_whose_transfer_failed_is_taken_last_but_not_withheld():
    staging = Staging(1 << 20)
    failed, quiet = staging.take(0), staging.take(0)
    assert staging.take(0) is None
    staging.give_back(failed, quiet=False)
    staging.give_back(quiet, quiet=True)
    assert [staging.take(0), staging.take(0)] == [quiet, failed]
