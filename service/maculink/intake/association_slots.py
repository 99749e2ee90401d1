"""Enforces `listener.max_associations` so that idle associations cannot lock a sender out."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from maculink.intake.access_control import CallingEntity
from maculink.intake.store_scp import StoreScpProvider

log = logging.getLogger(__name__)

IDLE_EVICTION_SECONDS = 10
"""With every slot in use, an association that has stored nothing for this long loses its slot."""
_ACTIVE_SECONDS = 1
"""An association that stored data this recently is never evicted."""


@dataclass(frozen=True)
class _Slot:
    caller: CallingEntity
    acquired_time: float = field(default_factory=time.monotonic)


class AssociationSlots:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._slots: dict[StoreScpProvider, _Slot] = {}
        self._lock = threading.Lock()

    def acquire(self, provider: StoreScpProvider, caller: CallingEntity) -> bool:
        """Return whether the association may proceed. Evicts an idle one if necessary."""
        with self._lock:
            if len(self._slots) >= self._capacity:
                if (evicted := self._select_eviction(caller)) is None:
                    return False
                log.warning(
                    "Releasing an idle association of %s: listener.max_associations are open.",
                    self._slots.pop(evicted).caller,
                )
                evicted.assoc.network_timeout = 0  # its reactor then sends an A-RELEASE request
            self._slots[provider] = _Slot(caller)
            return True

    def release(self, provider: StoreScpProvider) -> None:
        with self._lock:
            self._slots.pop(provider, None)

    def has_slot(self, provider: StoreScpProvider) -> bool:
        return provider in self._slots

    def _select_eviction(self, caller: CallingEntity) -> StoreScpProvider | None:
        """Select the longest idle of those past the timeout or past their sender's fair share."""
        now = time.monotonic()
        counts = Counter(slot.caller for slot in self._slots.values())
        idle_seconds = {
            provider: now - max(provider.last_store_time, slot.acquired_time)
            for provider, slot in self._slots.items()
        }
        candidates = [
            provider
            for provider, slot in self._slots.items()
            if idle_seconds[provider] >= IDLE_EVICTION_SECONDS
            or (
                counts[slot.caller] > counts[caller] + 1
                and now - provider.last_store_time >= _ACTIVE_SECONDS
            )
        ]
        return max(candidates, key=idle_seconds.__getitem__, default=None)
