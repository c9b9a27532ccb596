"""Runs the connector's tests again, on the Python sources of each official vLLM release.

Their engine cores, schedulers and extensible caches run unedited. Only kernels need a GPU. The
oldest supported version is the one that is installed, so it is not here.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.wheels import sources_of

from kvpool_client._vllm_compat.versions import SUPPORTED_VLLM

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")

SUITE = Path(__file__).parents[1] / "client/vllm"
# The whole suite runs on the oldest and the newest version. Those between mix the features of the
# two, so by default they run only the tests that reach a difference between versions.
VERSION_TESTS = [
    "test_versions.py",
    "test_router_hashes.py",
    "test_contract.py::test_an_empty_step_runs_each_hook_once_does_nothing_and_reports_finished_work",
    "test_events.py::test_an_event_differs_from_vllms_own_only_in_medium_and_mm_hashes",
    "test_encoder_cache.py::test_an_image_is_encoded_once_and_another_never_hits",
    "test_recompute.py::test_a_victim_is_given_back_and_another_engine_goes_on_from_its_blocks",
    "families/test_families.py::test_a_hit_can_end_inside_a_block",
    "families/test_families.py::test_the_state_of_a_partial_tail_is_not_kept_as_that_of_its_block",
    "families/test_families.py::test_a_local_partial_tail_is_copied_up_to_its_last_token",
    "families/test_families.py::test_prompts_that_branch_anywhere_read_right_partial_tails",
    "families/test_families.py::test_a_request_that_is_aborted_exactly_at_its_partial_tail_saves_it",
    "namespace/test_ids.py",
    "namespace/test_keys.py::test_a_uuid_never_passes_for_a_content_hash",
    "namespace/test_weights.py::test_an_engine_that_sleeps_and_wakes_goes_on_sharing",
    "scheduler/test_loads.py::test_a_failed_block_is_reported_with_the_load_and_recomputed",
    "scheduler/test_loads.py::test_a_failed_block_of_a_hybrid_recomputes_the_request",
]


@pytest.mark.timeout(1800)  # It is a whole suite, and each of its tests has the usual limit.
@pytest.mark.parametrize("minor", SUPPORTED_VLLM[:0:-1])
def test_the_connector_tests_pass_on_official_vllm(minor, tmp_path):
    is_whole = minor == SUPPORTED_VLLM[-1] or os.environ.get("WHOLE_SUITE") == "1"
    tests = [SUITE] if is_whole else [SUITE / name for name in VERSION_TESTS]
    env = os.environ | {
        "PYTHONPATH": str(sources_of(f"vllm=={minor}.0")),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(tmp_path),  # Two versions would overwrite each other's entries.
    }
    script = (
        f"import sys, pytest, vllm; assert vllm.__version__ == '{minor}.0';"
        "sys.exit(pytest.main([*sys.argv[1:], '-q', '-p', 'no:cacheprovider']))"
    )
    command = [sys.executable, "-c", script, *tests]
    assert subprocess.run(command, env=env, cwd=SUITE.parents[2]).returncode == 0
