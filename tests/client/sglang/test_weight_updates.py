"""No KV crosses an update of the weights. The updates go through SGLang's own manager of them."""

import contextlib
from unittest import mock

import pytest
import torch
from support.sglang.contents import Contents
from support.sglang.ranks import prompt

# isort: split
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler_components import weight_updater

OLD, NEW = Contents(1), Contents(2)


@pytest.fixture(autouse=True)
def without_collectives():
    with mock.patch.multiple(
        weight_updater,
        control_request_barrier=lambda: None,
        control_request_all_gather_object=lambda value: [value],
    ):
        yield


def update(engine, value, ranks=None, **request):
    """Every rank gets the update, and it sets the weights of those in `ranks`."""
    for rank in engine.ranks:
        if ranks is None or rank.number in ranks:
            rank.on_update = lambda rank=rank: set_weights(rank, value)
        rank.weight_updater.update_weights_from_disk(
            io_struct.UpdateWeightFromDiskReqInput(model_path="new", **request)
        )


def set_weights(rank, value):
    with torch.no_grad():
        rank.model.norm.weight.fill_(value)


def save(engine, contents, seed=0):
    for rank in engine.ranks:
        rank.run()
    engine.save(prompt(engine, 3, seed), contents)


def hits(engine, contents, seed=0):
    return engine.load(prompt(engine, 3, seed), contents) == 3


@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_an_update_with_no_version_gives_an_engine_a_namespace_of_its_own(engine, kind):
    one, other, unchanged = (engine(kind, tp=2) for _ in range(3))
    save(one, OLD)
    update(one, 2), update(other, 2)
    assert not hits(one, NEW)
    save(one, NEW)
    assert hits(one, NEW) and not hits(other, NEW) and hits(unchanged, OLD)


def test_engines_share_under_a_version_but_not_with_another_runs(engine):
    one, other, another_run = (engine() for _ in range(3))
    save(one, OLD)
    for each, value in ((one, 2), (other, 2), (another_run, 3)):
        update(each, value, weight_version="step-1")
    save(one, NEW)
    assert hits(other, NEW) and not hits(another_run, NEW)


def test_a_version_names_only_the_first_weights_that_had_it(engine):
    one, other = engine(), engine()
    update(one, 2, weight_version="step-1"), update(other, 2, weight_version="step-1")
    save(one, NEW)
    update(other, 2)  # Its norms are the same, but other weights may not be.
    assert not hits(other, NEW)


def test_the_version_at_start_up_names_no_later_weights(engine):
    one, other = (engine(flags={"weight_version": "base"}) for _ in range(2))
    update(one, 2), update(other, 2)
    save(one, NEW)
    assert not hits(other, NEW)


@pytest.mark.parametrize("earlier_version", [None, "step-1"], ids=["initial", "updated"])
def test_a_version_that_is_set_before_an_update_names_no_later_weights(engine, earlier_version):
    early, other = engine(), engine()
    if earlier_version:
        update(early, 3, weight_version=earlier_version)
    early.ranks[0].record_weight_version_change("step-2")
    update(early, 2)  # Its norms become the other's, but other weights may not.
    update(other, 2, weight_version="step-2")
    save(early, OLD)
    assert not hits(other, NEW)


def test_a_rank_whose_own_weights_are_unchanged_leaves_the_namespace_too(engine):
    one, unchanged = engine("mla", tp=2), engine("mla", tp=2)
    update(one, 2, ranks=[1])
    save(one, NEW)
    assert not hits(unchanged, OLD)


@pytest.mark.parametrize("flush_cache", [False, True], ids=["not asked for", "refused"])
def test_an_engine_shares_nothing_until_its_old_kv_is_flushed(engine, flush_cache):
    stale, other = engine(), engine()
    save(stale, OLD)
    stale.ranks[0].is_idle = False
    update(other, 2, weight_version="step-1")
    update(stale, 2, weight_version="step-1", flush_cache=flush_cache)
    save(stale, OLD, seed=1)
    assert not hits(other, NEW, seed=1)

    stale.ranks[0].is_idle = True
    stale.ranks[0].flush_cache()
    assert not hits(stale, NEW, seed=1)
    save(stale, NEW, seed=1)
    assert hits(other, NEW, seed=1)


def test_nothing_is_saved_or_loaded_while_an_update_is_open(engine):
    one, unchanged = engine(), engine()
    save(one, OLD)
    manager = one.ranks[0].weight_updater
    manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput())
    assert not hits(one, OLD)
    save(one, NEW, seed=1)
    manager.end_weight_update(io_struct.EndWeightUpdateReqInput())
    assert not hits(unchanged, OLD, seed=1) and not hits(one, NEW, seed=1)
    save(one, NEW, seed=2)
    assert hits(one, NEW, seed=2) and not hits(unchanged, OLD, seed=2)


def update_in_parts(engine, version, outcomes, is_idle=True):
    """One update in a call for each outcome, which is what loading that call's tensors gives."""
    (rank,) = engine.ranks
    manager, loader = rank.weight_updater, rank.tp_worker.model_runner.weight_updater
    loader.receive_weights_from_distributed = lambda **_: []
    loader.load_weights_from_distributed = mock.Mock(side_effect=outcomes)
    request = io_struct.UpdateWeightsFromDistributedReqInput(
        names=[], dtypes=[], shapes=[], weight_version=version
    )
    rank.is_idle = is_idle
    manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput())
    set_weights(rank, 2)
    for _ in outcomes:
        with contextlib.suppress(OSError):
            manager.update_weights_from_distributed(request)
    manager.end_weight_update(io_struct.EndWeightUpdateReqInput())
    rank.is_idle = True
    rank.flush_cache()


@pytest.mark.parametrize("failure", [(False, "no such tensor"), OSError()], ids=str)
def test_an_update_that_fails_in_part_is_not_shared_under_its_version(engine, failure):
    broken, healthy, loaded = engine(), engine(), (True, "")
    update_in_parts(broken, "step-1", [loaded, failure, loaded])
    update_in_parts(healthy, "step-1", [loaded] * 3)
    save(broken, OLD)
    assert not hits(healthy, NEW)

    update_in_parts(broken, "step-2", [loaded] * 3)
    # SGLang reports a refused flush as a failure, although the weights have arrived.
    update_in_parts(healthy, "step-2", [loaded] * 3, is_idle=False)
    save(broken, NEW)
    assert hits(healthy, NEW)


@pytest.mark.parametrize("has_other_rank_failed", [False, True])
def test_an_update_that_fails_on_another_rank_is_not_shared(engine, has_other_rank_failed):
    one, healthy = engine(), engine()
    with mock.patch.object(
        weight_updater,
        "control_request_all_gather_object",
        lambda value: [value, has_other_rank_failed],
    ):
        update(one, 2, weight_version="step-1")
    update(healthy, 2, weight_version="step-1")
    save(one, NEW)
    assert hits(healthy, NEW) is not has_other_rank_failed


def test_an_update_that_raises_still_ends_sharing(engine):
    one = engine()
    save(one, OLD)
    one.ranks[0].on_update = mock.Mock(side_effect=OSError)
    with pytest.raises(OSError):
        update(one, 2, ranks=[])
    assert not hits(one, OLD)


@pytest.mark.parametrize("are_kept", [True, False])
def test_an_engine_that_released_its_weights_shares_again_only_if_they_come_back(engine, are_kept):
    one = engine()
    save(one, OLD)
    (rank,) = one.ranks
    manager = rank.weight_updater
    manager.memory_saver_adapter = mock.Mock()
    rank.pause_state = mock.Mock(paused=False)
    with mock.patch.object(torch, "get_device_module"):
        manager.release_memory_occupation(
            io_struct.ReleaseMemoryOccupationReqInput(tags=["weights"])
        )
        assert not hits(one, OLD)
        if not are_kept:
            set_weights(rank, 0)
        manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput(tags=["weights"]))
    assert hits(one, OLD) == are_kept
