"""The contract of a policy: a context in, a decision out. It does no I/O and changes none of its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.config.policy import Policy
from gateway.conversation import Ask, Conversation, Plan, Summary
from gateway.search.features import Features
from gateway.state.ledger import Ledger
from gateway.state.plans import PolicyState, Previous

UNLIMITED = 2**60


@dataclass(frozen=True)
class Context:
    """All that an algorithm is given."""

    conversation: Conversation
    features: Features
    policy: Policy
    ledger: Ledger
    ceiling: int = UNLIMITED
    """The least of the window and the header's and the route's budgets. No plan passes it."""
    may_cut_question: bool = False
    room: int = UNLIMITED
    """What surely fits the window, allowing for another tokenizer."""
    state: PolicyState = field(default_factory=PolicyState)
    """From the decision for the conversation's previous request."""
    can_ask: bool = False
    """If the model asks for what it lacks, the request will be sent again."""
    asks: tuple[Ask, ...] = ()
    """What the model has asked for, in the earlier calls for this request."""
    compacts: bool = False
    """The API says that the client wants a summary to stand for its history."""

    @property
    def previous(self) -> Previous | None:
        return self.ledger.previous

    @property
    def limit(self) -> int:
        """A margin and a policy's own budget give way to what must be kept, so they never cause a refusal."""
        return min(self.ceiling, self.room, self.policy.budget or UNLIMITED)


@dataclass(frozen=True)
class Decision:
    plan: Plan
    state: PolicyState = field(default_factory=PolicyState)
    """For the conversation's next request."""
    upcoming: tuple[Summary, ...] = ()
    """Summaries that later requests are likely to need, which a slow summariser may start on."""


Algorithm = Callable[[Context], Decision]
