"""Decides when an engine keeps new work from a master that is overloaded.

A master spends about half as much on receiving and shedding a call as on serving it. So shedding
alone cannot keep it quick: its callers must also send less.
"""

import math
import random

_SLOW_ROUND_TRIP_S = 0.05
# These two times are random in their ranges, so that engines resume one by one.
_PAUSE_S = (0.5, 1.0)
_WARY_S = (10.0, 60.0)


class OverloadPause:
    """The time in which an engine sends no lookup, locate or reserve.

    A pause follows each batch that was shed. For a while after that, a short one also follows each
    slow round trip, so that what has piled up behind it does not make the next one slower.
    """

    def __init__(self) -> None:
        self.ends_at_s = -math.inf
        self._wary_until_s = -math.inf

    def on_reply(self, sent_at_s: float, now_s: float, was_shed: bool) -> None:
        round_trip_s = now_s - sent_at_s
        if was_shed:
            self.ends_at_s = now_s + random.uniform(*_PAUSE_S)
            self._wary_until_s = now_s + random.uniform(*_WARY_S)
        elif now_s < self._wary_until_s and round_trip_s > _SLOW_ROUND_TRIP_S:
            self.ends_at_s = max(self.ends_at_s, now_s + min(round_trip_s, _PAUSE_S[0]))
