from dataclasses import dataclass

from gateway.config.policy import Policy
from gateway.conversation import Conversation
from gateway.search.features import Features
from gateway.state.ledger import Ledger

UNLIMITED = 2**60


@dataclass(frozen=True)
class Job:
    """All that an algorithm is given."""

    conversation: Conversation
    features: Features
    policy: Policy
    ledger: Ledger
    ceiling: int = UNLIMITED
    """The least of the window's room and the header's and the route's budgets. No plan passes it."""
    may_cut_question: bool = False

    @property
    def limit(self) -> int:
        """A policy's own budget gives way to what must be kept, so it never causes a refusal."""
        return min(self.ceiling, self.policy.budget or UNLIMITED)
