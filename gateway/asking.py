"""The rules of asking that the proxy and the library share: when a reply may ask, and what each ask has cost."""

from dataclasses import dataclass

from gateway.apis.base import Progress, Wire
from gateway.apis.fields import counted
from gateway.apis.stitchers import stitcher_for
from gateway.conversation import Ask, clean
from gateway.engine import Pruned
from gateway.policies.auto import MOST_ASKS
from gateway.search.tokens import count


@dataclass(frozen=True, slots=True)
class Discarded:
    """A call that ended in an ask."""

    ask: Ask
    tokens: int
    """Of its output."""
    cost: float
    """Dollars for that output, or 0 where the price is unknown."""


class AskLoop:
    """The calls of one request. `begin` each, pass its reply through `stitcher`, and `discard` it if it asked."""

    def __init__(self, wire: Wire) -> None:
        self.stitcher = stitcher_for(wire)
        self.discarded: list[Discarded] = []
        self._tag = ""

    def begin(self, pruned: Pruned) -> None:
        plan = pruned.plan
        invited = bool(plan.tag) and not plan.withdrawn
        # Once a request has had an invitation, its tag is removed from every later call's reply too.
        self._tag = plan.tag or self._tag
        self.stitcher.begin(self._tag, may_ask=invited and len(self.discarded) < MOST_ASKS)

    def discard(self, pruned: Pruned, ask: Ask, progress: Progress) -> None:
        model = pruned.options.model
        reported = progress.usage.reported if progress.usage else {}
        tokens = counted(reported, "completion_tokens") or counted(reported, "output_tokens") or 0
        if not (tokens and progress.ended):
            # A call that is cancelled has reported no output, or only its first token.
            tokens = max(tokens, round(count(clean(self.stitcher.output)) * model.scale))
        self.discarded.append(Discarded(ask, tokens, tokens * (model.output_price or 0) / 1e6))
