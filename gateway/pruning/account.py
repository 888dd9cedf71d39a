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
    rent: float = 0.0
    """Paid since the last cut for reading tokens that a cut would drop."""
    misses: int = 0
    """Turns since the provider's cache last did what was expected of it."""
    cut: bool = False
    """Some request of the conversation was changed."""


@dataclass(frozen=True, slots=True)
class Account:
    seen: bytes
    """A mark for each message of the request, system messages aside."""
    head: bytes
    time: float
    plan: Plan
    """Its indexes count the same messages as `seen`."""
    balance: Balance


@dataclass(frozen=True, slots=True)
class Precedent:
    """An account as it bears on the present request."""

    account: Account
    length: int
    """The present request's messages before this index are as they were."""
    plan: Plan | None
    """For those messages, without a token count. None if the client has since trimmed one that it forwarded."""
    same_head: bool
    trimmed: bool
    rewritten: bool


class Lineage:
    """Where one request stands among those of its client, route and policy, which `scope` stands for."""

    def __init__(self, conversation: Conversation, scope: bytes, schemas: Sequence[bytes]) -> None:
        self._conversation, self._scope, self._schemas = conversation, scope, schemas
        late = "s" in conversation.shape[conversation.head :]
        self._body = conversation.indexes("uact") if late else range(conversation.head, len(conversation))
        keys = [conversation.keys[i] for i in self._body] if late else conversation.keys[conversation.head :]
        self._seen = np.frombuffer(b"".join(keys), np.uint64)[::2].tobytes()

    @cached_property
    def _head(self) -> bytes:
        return digest(*self._schemas, *self._conversation.keys[: self._conversation.head])

    @property
    def anchor(self) -> bytes:
        return self._anchor(len(self._body))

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

    def account(self, plan: Plan, time: float, balance: Balance) -> Account:
        body, shape = self._body, self._conversation.shape
        own = replace(plan, kept=tuple([index for index in plan.kept if shape[index] != "s"]))
        return Account(self._seen, self._head, time, _moved(own, lambda index: bisect_left(body, index)), balance)

    def _continuing(self, account: Account, length: int) -> Precedent:
        trimmed = len(account.seen) // _MARK - length
        rewritten = not self._seen.endswith(account.seen[-_MARK:], 0, length * _MARK)
        end, old, body = length - rewritten + trimmed, account.plan, self._body
        old = Plan(
            old.kept[: bisect_left(old.kept, end)],
            0,
            old.reason,
            tuple(note for note in old.notes if note.host < end),
            tuple(cut for cut in old.excerpts if cut.index < end),
        )
        plan, stop = None, body[length - rewritten]
        if min([*old.kept[:1], *(note.quoted[0] for note in old.notes if note.quoted)], default=trimmed) >= trimmed:
            plan = _moved(old, lambda place: body[min(max(0, place - trimmed), len(body) - 1)])
            system = [index for index in self._conversation.indexes("s") if index < stop]
            plan = replace(plan, kept=tuple(sorted([*system, *plan.kept])))
        return Precedent(account, stop, plan, account.head == self._head, trimmed > 0, rewritten)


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
