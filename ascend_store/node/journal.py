"""Recent requests, and why each hit no further."""

from collections import Counter

from ascend_store.core.rules import Rules
from ascend_store.node.tiers import Tiers
from ascend_store.pool import wire


class Journal:
    def __init__(self, tiers: Tiers, rules: Rules) -> None:
        self._tiers, self._rules = tiers, rules

    def looked_up(
        self, engine: wire.Describe | None, lookup: wire.Lookup, found: wire.Found
    ) -> None:
        """The engine has just been sent this answer."""

    def hear(self, engine: wire.Describe | None, report: wire.Report) -> Counter[str]:
        """Gives the report's counts, with each miss under the best reason that is known."""
        return Counter(report.counts)

    def recent(self) -> dict[str, int | float]:
        """The fields of the API's `Recent`."""
        return {}
