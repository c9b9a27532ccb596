"""What the pool has done for engines' prompts: the hit rate, its upper bound, and time saved."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.observe.misses import MissFinding
from kvpool_server.master.observe.models import ModelUsage

MAX_AWAITED_LOADS = 1 << 16
# No size or health of the pool would have turned a miss with one of these reasons into a hit.
_NEW_TEXT = ("never_stored", "other_namespace", "other_tenant")
_FIGURES = ("tokens", "held_tokens", "supplied_tokens", "reusable_tokens", "saved_seconds")
_DECAY = 0.999  # Of the earlier prefills' weight, at each new one.


@dataclass
class _ModelPrompts:
    """One model's counters, and the speed of its prefills."""

    tokens: int = 0
    held_tokens: int = 0  # Those that the engines' own caches had.
    supplied_tokens: int = 0  # Those that were loaded from the pool and verified.
    reusable_tokens: int = 0  # Those that a pool which lost nothing would have supplied.
    saved_seconds: float = 0.0
    untimed_tokens: int = 0  # Supplied, but not yet in `saved_seconds`.
    # A least-squares fit of seconds to tokens. It follows the long prefills, since a short one
    # takes a whole step however few tokens it has.
    tokens_by_seconds: float = 0.0
    tokens_squared: float = 0.0

    def add_prefill(self, tokens: int, seconds: float) -> None:
        self.tokens_by_seconds = _DECAY * self.tokens_by_seconds + tokens * seconds
        self.tokens_squared = _DECAY * self.tokens_squared + tokens * tokens
        self.add_supplied(0)

    def add_supplied(self, tokens: int) -> None:
        self.supplied_tokens += tokens
        self.untimed_tokens += tokens
        if self.tokens_squared:
            self.saved_seconds += self.untimed_tokens * self.tokens_by_seconds / self.tokens_squared
            self.untimed_tokens = 0


class _AdmittedPrompt(NamedTuple):
    """One sequence's prompt, in tokens, as it stood when its engine admitted it."""

    model: _ModelPrompts
    tokens: int
    held_tokens: int
    hit_tokens: int
    reusable_tokens: int

    def record(self, loaded_tokens: int) -> None:
        self.model.tokens += self.tokens
        self.model.held_tokens += self.held_tokens
        self.model.reusable_tokens += self.reusable_tokens
        # A request that is preempted loads again, which supplies no more of its prompt.
        self.model.add_supplied(min(loaded_tokens, self.hit_tokens))


class PromptUsage:
    """Counts each prompt once, under its model's name.

    A prompt that hits is counted when a dump report says how much of it was loaded. So a failed
    load is no hit, and no counter ever falls.
    """

    def __init__(self, models: ModelUsage) -> None:
        self._models = models
        self._by_model: dict[str, _ModelPrompts] = {}
        # By the hash of the two ids, which can be long. The oldest are of engines that have died.
        self._awaited_loads: OrderedDict[int, _AdmittedPrompt] = OrderedDict()

    def on_admit(
        self, namespace_id: NamespaceId, admit: pb.Admit, misses: Iterable[MissFinding] = ()
    ) -> None:
        loadable = admit.prompt_tokens - admit.held_tokens - admit.barred_tokens
        if admit.barred_tokens and loadable <= 1 and not admit.hit_tokens:
            return  # It may load nothing. The one token is the last, which is always computed.
        lost = sum(miss["tokens"] for miss in misses if miss["reason"] not in _NEW_TEXT)
        hit = admit.hit_tokens
        reusable = max(hit, min(hit + admit.skipped_tokens + lost, loadable))
        model = self._model_of(namespace_id)
        prompt = _AdmittedPrompt(model, admit.prompt_tokens, admit.held_tokens, hit, reusable)
        if not hit:
            return prompt.record(0)
        self._awaited_loads[hash((admit.request_id, admit.sequence_id))] = prompt
        if len(self._awaited_loads) > MAX_AWAITED_LOADS:
            self._awaited_loads.popitem(last=False)

    def on_dump_report(self, report: pb.DumpReport) -> None:
        if not (report.finished or report.loaded_tokens):
            return
        if report.namespace_id and (timeline := report.timeline).prefill_tokens:
            model = self._model_of(NamespaceId(report.namespace_id))
            model.add_prefill(timeline.prefill_tokens, timeline.prefill_us / 1e6)
        if prompt := self._awaited_loads.pop(hash((report.request_id, report.sequence_id)), None):
            prompt.record(report.loaded_tokens)

    def document(self) -> dict[str, Any]:
        """The `prompts` part of the status document."""
        rows: list[dict[str, Any]] = [
            {"model": name, **{figure: getattr(model, figure) for figure in _FIGURES}}
            for name, model in sorted(self._by_model.items())
        ]
        totals = {figure: sum(row[figure] for row in rows) for figure in _FIGURES}
        tokens = totals["tokens"]
        return {
            "hit_rate": totals["supplied_tokens"] / tokens if tokens else None,
            "best_hit_rate": totals["reusable_tokens"] / tokens if tokens else None,
            **totals,
            "models": rows,
        }

    def _model_of(self, namespace_id: NamespaceId) -> _ModelPrompts:
        name = self._models.label(namespace_id)
        if name not in self._by_model:
            self._by_model[name] = _ModelPrompts()
        return self._by_model[name]
