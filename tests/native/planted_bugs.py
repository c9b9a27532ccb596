"""Bugs that are planted in a copy of the shipped sources, to show that the scenarios catch them.

All are compiled into one program. Each acts only while $PLANTED_BUG holds its name.
"""

from pathlib import Path
from typing import NamedTuple

# In an edit, PLANTED stands for "this bug is on". C++ sees it as PLANTED("the bug's name").
PRELUDE = """
#include <cstdlib>
#include <cstring>
#define PLANTED(name) ([] { \\
  static const bool is_on = !std::strcmp(std::getenv("PLANTED_BUG"), name); \\
  return is_on; \\
}())
"""


class Edit(NamedTuple):
    """Text that occurs once in a file of kvpool_client/_transfer/native, and what replaces it."""

    file: str
    old: str
    new: str


class Bug(NamedTuple):
    """A planted bug: the scenario that must catch it, and the edits that make it.

    `evidence` is text that the scenario's output must have when it fails.
    """

    scenario: str
    evidence: str
    edits: list[Edit]


def before(file, text, statement):
    """Return an edit that inserts a statement before some text."""
    return Edit(file, text, f"{statement}\n{text}")


def give_back_now(checkout_type, arguments):
    """Return a statement that ends the variable `checkout` early, and leaves an empty one."""
    return f"if (PLANTED) {{ checkout.~Checkout(); new (&checkout) {checkout_type}({arguments}); }}"


_PLANE = "data_plane.h"
_CUDA = "device/cuda_device.h"
_KERNEL = "device/kernel.cu"
_STAGED = "transports/staged.h"
_WAIT_FOR_ENGINE = "const bool is_ready = co_await wait_for("
_WAIT_FOR_SLICES = "co_await AllSlicesFinished{"
_DRAIN = "const bool has_drained = co_await drain(buffer);"
_STAGE = "if (task.transfer.is_put) co_await stage("
_NOT_PINNED = "a copy of host memory that is not in one pinned range"
_WRONG_SEGMENT = "check failed: segment_is_as_the_host_path_leaves_it"
_WRONG_GET = "check failed: every_block_has_the_wanted_result"
_EARLY_KERNEL = "check failed: kernel_waits_for_the_engine"
_EARLY_DONE = "check failed: done_waits_for_the_gpu"
_QUEUED_CHUNKS = "chunks_that_queue_behind_a_held_kernel_keep_their_own_bytes_and_sums"


def skip_the_chunks_wait(mode):
    wait = "succeeded = co_await wait_for_queued_work("
    return before(_CUDA, wait, f"if (!(PLANTED && chunk.mode == Mode::{mode}))")


BUGS = {
    "a_put_ignores_the_engines_event": Bug(
        "a_put_reads_the_cache_only_after_the_engines_work",
        _EARLY_KERNEL,
        [
            before(
                _PLANE,
                "return transfer.is_put && transfer.cancelled() ?",
                "if (PLANTED && transfer.is_put) return WorkState::kDone;",
            )
        ],
    ),
    "a_nic_put_starts_before_the_engines_event": Bug(
        "a_nic_reads_the_cache_only_after_the_engines_work",
        "check failed: nic_waits_for_the_engine",
        [
            # The kernel still waits, so only the NIC is early.
            before(
                _PLANE,
                _WAIT_FOR_ENGINE,
                "if (PLANTED && transfer->is_put) submit(transfer, links);",
            ),
            before(_PLANE, "if (transfer->is_put) submit(transfer, links);", "if (!PLANTED)"),
            before(
                _STAGED,
                _STAGE,
                "if (PLANTED) co_await send_or_receive(task, bytes, checkout, registered, limits);",
            ),
        ],
    ),
    "a_gets_scatter_ignores_the_engines_event": Bug(
        "a_get_fetches_at_once_but_writes_the_cache_only_after_the_engines_work",
        _EARLY_KERNEL,
        [skip_the_chunks_wait("kScatter")],
    ),
    "zeroing_ignores_the_engines_event": Bug(
        "a_miss_is_zeroed_only_after_the_engines_work",
        _EARLY_KERNEL,
        [
            before(
                _PLANE,
                _WAIT_FOR_ENGINE,
                """if (PLANTED) {
                  const std::vector<Slice> absent = transfer->slices_to_zero();
                  const Task early{*transfer, absent};
                  co_await transfer->device->zero(early);
                }""",
            ),
            skip_the_chunks_wait("kZero"),
        ],
    ),
    "a_device_buffer_is_given_back_before_its_stream_has_drained": Bug(
        _QUEUED_CHUNKS,
        _WRONG_SEGMENT,
        [before(_CUDA, _DRAIN, give_back_now("BufferPool::Checkout", "put_buffers_"))],
    ),
    "sums_are_read_before_their_download_ends": Bug(
        _QUEUED_CHUNKS,
        _WRONG_SEGMENT,
        [
            before(_CUDA, "std::copy_n(buffer.host_sums, chunk.sums.size(),", "if (!PLANTED)"),
            before(
                _CUDA,
                _DRAIN,
                "if (PLANTED) std::copy(buffer.host_sums, buffer.host_sums + chunk.sums.size(), "
                "chunk.sums.begin());",
            ),
        ],
    ),
    "done_is_reported_before_the_copies_end": Bug(
        "a_transfer_is_done_only_after_its_last_copy",
        _EARLY_DONE,
        [before(_PLANE, _WAIT_FOR_SLICES, "if (PLANTED) transfer->end();")],
    ),
    "done_is_reported_before_the_zeros": Bug(
        "a_miss_is_done_only_after_its_zeros",
        _EARLY_DONE,
        [before(_PLANE, "const std::vector<Slice> missed =", "if (PLANTED) transfer->end();")],
    ),
    "done_is_read_with_no_memory_ordering": Bug(
        "a_caller_that_polls_done_may_read_the_cache",
        "ThreadSanitizer: data race",
        [
            before(
                "blocks/transfer.h",
                "return done_; }",
                "if (PLANTED) return done_.load(std::memory_order_relaxed);",
            )
        ],
    ),
    "dma_uses_memory_that_is_not_pinned": Bug(
        "memory_that_is_not_pinned_is_copied_through_a_pinned_buffer",
        _NOT_PINNED,
        [before("device/device.h", "DeviceCopy result;", "if (PLANTED) chunk.is_pinned = true;")],
    ),
    "a_copy_spans_two_pinned_steps": Bug(
        "a_pinned_segment_is_copied_in_place_across_its_steps",
        _NOT_PINNED,
        [
            Edit(
                _CUDA, "size = std::min(end - at,", "size = PLANTED ? end - at : std::min(end - at,"
            )
        ],
    ),
    "the_cpu_reads_device_memory": Bug(
        "a_nic_reads_registered_blocks_in_place_and_stages_the_rest",
        "ThreadSanitizer: SEGV",
        [
            before(
                _STAGED,
                "uint64_t bytes = staged_bytes(task, registered);",
                "if (PLANTED) stage_from_host(task, staging, registered);",
            )
        ],
    ),
    "a_staging_range_is_given_back_before_it_is_verified": Bug(
        "a_get_keeps_its_staging_range_until_it_is_verified",
        _WRONG_GET,
        [
            before(
                _STAGED,
                "if (!task.transfer.is_put) co_await unstage(",
                give_back_now("StagingBuffer::Checkout", "buffer, limits"),
            )
        ],
    ),
    "a_range_that_a_nic_may_still_write_is_reused_at_once": Bug(
        "a_nics_late_write_reaches_neither_the_cache_nor_the_next_get",
        _WRONG_GET,
        [
            before(
                "transports/nic_transport.h",
                "checkout.may_still_be_written = !task",
                "if (!PLANTED)",
            )
        ],
    ),
    "the_kernel_shuffles_over_half_a_warp": Bug(
        "a_pinned_segment_is_copied_in_place_across_its_steps",
        _WRONG_SEGMENT,
        [Edit(_KERNEL, "distance = kWarpSize / 2;", "distance = kWarpSize / (PLANTED ? 4 : 2);")],
    ),
    "the_kernel_leaves_a_lane_out_of_its_shuffles": Bug(
        "a_pinned_segment_is_copied_in_place_across_its_steps",
        "a shuffle that leaves out some lanes",
        [Edit(_KERNEL, "0xFFFFFFFF,", "PLANTED ? 0x7FFFFFFF : 0xFFFFFFFF,")],
    ),
    "the_kernel_gives_two_words_one_checksum_mask": Bug(
        "a_pinned_segment_is_copied_in_place_across_its_steps",
        _WRONG_SEGMENT,
        [Edit(_KERNEL, "mask + tile.mask_step);", "PLANTED ? mask : mask + tile.mask_step);")],
    ),
    "the_kernel_makes_wide_accesses_at_odd_addresses": Bug(
        "whole_words_at_an_odd_address_move_as_on_the_host",
        "a misaligned access",
        [Edit(_KERNEL, "bits = tile.address |", "bits = (PLANTED ? 0 : tile.address) |")],
    ),
}


def plant(native: Path) -> None:
    """Edit a copy of kvpool_client/_transfer/native."""
    for name, bug in BUGS.items():
        for edit in bug.edits:
            text = (native / edit.file).read_text()
            assert text.count(edit.old) == 1, f"{name}: {edit.file} needs one {edit.old!r}"
            new = edit.new.replace("PLANTED", f'PLANTED("{name}")')
            (native / edit.file).write_text(text.replace(edit.old, new))
