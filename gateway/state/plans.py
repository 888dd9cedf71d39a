"""What is remembered of a request, and how the next request of its conversation finds it. Clients send no id."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gateway.conversation import Conversation, Note, Plan, digest

# An account is filed under this many messages before its request's last one, which the client may yet rewrite.
_ANCHOR = 8
# How many replies back the previous request is looked for: some turns may have gone to another model.
_LOOK_BACK = 3
_MARK = 8


@dataclass(frozen=True, slots=True)
class Balance:
    """Running totals for a conversation, in tokens at the plain input price."""

    spent: float = 0.0
    direct: float = 0.0
    """What it would have cost without Winnow."""
    misses: int = 0
    """Turns since the provider's cache last did what was expected of it."""
    cut: bool = False
    """Some request of the conversation was changed."""


@dataclass(frozen=True, slots=True)
class PolicyState:
    """What a policy carries from one request of a conversation to the next."""

    rent: float = 0.0
    """Paid since the last cut for reading tokens that a cut would drop."""


@dataclass(frozen=True, slots=True)
class Account:
    seen: bytes
    """A mark for each message of the request, system messages aside."""
    system: list[int]
    """Where those were."""
    head: bytes
    """A digest of the tools and the leading system messages."""
    time: float
    plan: Plan
    balance: Balance
    state: PolicyState


@dataclass(frozen=True, slots=True)
class Precedent:
    """An account as it bears on the present request."""

    account: Account
    length: int
    """The present request's messages before this index are as they were."""
    plan: Plan | None
    """For those messages, without a token count. None if the client has since trimmed its history."""
    same_head: bool
    trimmed: bool
    rewritten: bool


class Lineage:
    """Where one request stands among those of its client, route and policy, which `scope` stands for."""

    def __init__(self, conversation: Conversation, scope: bytes, schemas: Sequence[bytes]) -> None:
        self._conversation, self._scope, self._schemas = conversation, scope, schemas
        self._system, keys = conversation.indexes("s"), conversation.keys[conversation.head :]
        if len(self._system) > conversation.head:
            keys = [conversation.keys[index] for index in conversation.indexes("uact")]
        self._seen = np.frombuffer(b"".join(keys), np.uint64)[::2].tobytes()

    @cached_property
    def _head(self) -> bytes:
        return digest(*self._schemas, *self._conversation.keys[: self._conversation.head])

    @property
    def anchor(self) -> bytes:
        return self._anchor(len(self._seen) // _MARK)

    def _anchor(self, length: int) -> bytes:
        return digest(self._scope, self._seen[max(0, length - 1 - _ANCHOR) * _MARK : (length - 1) * _MARK])

    def find(self, fetch: Callable[[bytes], Account | None]) -> Precedent | None:
        """The newest request that this one continues. An edit or a retry continues the one before it."""
        shape, reply = self._conversation.shape.replace("c", "a").replace("s", ""), None
        for _ in range(_LOOK_BACK):
            if (reply := shape.rfind("a", 0, reply)) <= 0:
                break
            account = fetch(self._anchor(reply))
            if account and account.seen.endswith(self._seen[: (reply - 1) * _MARK], 0, -_MARK):
                return self._continuing(account, reply)
        return None

    def account(self, plan: Plan, time: float, balance: Balance, state: PolicyState) -> Account:
        bare = Plan(plan.kept, plan.tokens, "", plan.notes, plan.excerpts)
        return Account(self._seen, self._system, self._head, time, bare, balance, state)

    def _continuing(self, account: Account, length: int) -> Precedent:
        """`length` of this request's messages, system messages aside, were in the earlier one."""
        had = len(account.seen) // _MARK
        trimmed, rewritten = had - length, not self._seen.endswith(account.seen[-_MARK:], 0, length * _MARK)
        then, now = _body(account.system, had), _body(self._system, len(self._seen) // _MARK)
        end, stop, old = then[had - 1] + (not rewritten), now[length - 1] + (not rewritten), account.plan
        notes, excerpts = [n for n in old.notes if n.host < end], [cut for cut in old.excerpts if cut.index < end]
        plan: Plan | None = Plan(old.kept[: bisect_left(old.kept, end)], 0, "", tuple(notes), tuple(excerpts))
        system = [index for index in self._system if index < stop]
        if trimmed:
            # Its summary may hold text that the client has since deleted.
            plan = None
        elif plan and system != [index for index in account.system if index < end]:
            kept = sorted(set(plan.kept).difference(account.system))
            plan = _moved(replace(plan, kept=tuple(kept)), lambda index: now[bisect_left(then, index)])
            plan = replace(plan, kept=tuple(sorted([*system, *plan.kept])))
        return Precedent(account, stop, plan, account.head == self._head, trimmed > 0, rewritten)


def _body(system: Sequence[int], length: int) -> Sequence[int]:
    """The indexes of the `length` messages that are not among `system`."""
    indexes = range(len(system) + length)
    return indexes[len(system) :] if not system or system[-1] < len(system) else sorted(set(indexes).difference(system))


def _moved(plan: Plan, to: Callable[[int], int]) -> Plan:
    def note(old: Note) -> Note:
        tiers = old.digest
        if tiers:
            listed, summarised = (to(tiers.listed[0]), to(tiers.listed[1])), tiers.summarised
            tiers = replace(tiers, listed=listed, summarised=(to(summarised[0]), to(summarised[1])))
        excerpts = tuple(replace(cut, index=to(cut.index)) for cut in old.excerpts)
        return Note(to(old.host), old.tokens, tiers, tuple(map(to, old.quoted)), excerpts, old.after)

    excerpts = tuple(replace(cut, index=to(cut.index)) for cut in plan.excerpts)
    return Plan(tuple(map(to, plan.kept)), plan.tokens, plan.reason, tuple(map(note, plan.notes)), excerpts)
