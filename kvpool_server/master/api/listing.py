"""The List RPC: what the pool holds, by tenant, model and tag, and its main prefixes."""

import heapq
from collections import Counter, defaultdict
from typing import Any

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._common.protocol.policy import DIGEST_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Survey
from kvpool_server.master.core import Core
from kvpool_server.master.observe.tenants import USAGE_FIGURES
from kvpool_server.validation import BadRequest

MAX_ROWS = 1000
_DEFAULT_ROWS = 20
_TAG_FIGURES = ("blocks", "used_bytes", "disk_blocks", "disk_used_bytes", "retained_blocks")
_TIERS = {(True, False): "memory", (False, True): "disk", (True, True): "memory and disk"}


class Listing:
    """One listing. Call `step` until it returns True, and then `document`."""

    def __init__(self, core: Core, request: pb.ListRequest) -> None:
        if request.rows > MAX_ROWS:
            raise BadRequest(f"a listing has at most {MAX_ROWS} rows of each kind")
        self._core = core
        self._rows = request.rows or _DEFAULT_ROWS
        self._survey = Survey(core.table, self._rows)
        self.step = self._survey.step

    def document(self) -> dict[str, Any]:
        """What `kvpool ls --json` prints."""
        core, survey = self._core, self._survey
        by_model: dict[str, Counter[str]] = defaultdict(Counter)
        for id_, row in core.table.namespace_usage().items():
            model = core.namespaces.models.get(NamespaceId(id_), "")
            by_model[model].update(dict(zip(USAGE_FIGURES, row, strict=True)))
        return {
            "tenants": self._largest("tenant", core.tenants.usage()),
            "models": self._largest("model", by_model),
            "tag_count": survey.tag_count,
            "tags": [
                _name_of(tag) | dict(zip(_TAG_FIGURES, figures, strict=True))
                for tag, *figures in survey.tags()
            ],
            "largest_prefixes": [self._prefix_row(*row) for row in survey.largest()],
            "hottest_prefixes": [self._prefix_row(*row) for row in survey.most_read()],
        }

    def _largest(self, kind: str, usage: dict[str, Counter[str]]) -> list[dict[str, Any]]:
        def size_of(name: str) -> int:
            return max(usage[name]["used_bytes"], usage[name]["disk_used_bytes"])

        return [
            {kind: name or None} | {figure: usage[name][figure] for figure in USAGE_FIGURES}
            for name in heapq.nlargest(self._rows, usage, key=size_of)
        ]

    def _prefix_row(
        self,
        id_: bytes,
        last_key: bytes,
        blocks: int,
        size_bytes: int,
        reads: int,
        idle_ms: int,
        is_in_memory: bool,
        is_on_disk: bool,
        expires_ms: int,
        retained_until_ms: int,
        tags: list[bytes],
    ) -> dict[str, Any]:
        namespaces, now_ms = self._core.namespaces, self._core.wall_ms

        def seconds_until(at_ms: int) -> float | None:
            return max(0, at_ms - now_ms) / 1000 if at_ms else None

        return {
            "namespace": id_.hex(),
            "tenant": namespaces.tenant_of(NamespaceId(id_)) or None,
            "model": namespaces.models.get(NamespaceId(id_)),
            "last_key": last_key.hex(),
            "blocks": blocks,
            "bytes": size_bytes,
            "reads": reads,
            "age_s": idle_ms // 1000,
            "tier": _TIERS[is_in_memory, is_on_disk],
            "expires_in_s": seconds_until(expires_ms),
            "retained_for_s": seconds_until(retained_until_ms),
            "tags": [text for tag in tags if (text := _name_of(tag)["tag"])],
        }


def _name_of(tag: bytes) -> dict[str, str | None]:
    """A cache salt has only a digest."""
    digest, text = tag[:DIGEST_BYTES], tag[DIGEST_BYTES:].decode(errors="replace")
    return {"tag": text or None, "salt_digest": None if text else digest.hex()}
