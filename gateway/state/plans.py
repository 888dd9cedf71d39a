"""What is remembered of a request, and how the next request of its conversation finds it. Clients send no id.

A record holds positions and hashes, never text. It is filed under all of its request's messages but the last, which
the client may yet rewrite. Some clients keep rewriting a few more, so a checkpoint further back points to it too.
A history that was trimmed or edited before that finds nothing, and is planned anew.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import eq

from gateway.conversation import Conversation, Plan, digest
from gateway.state.memory import RecordStore
from gateway.state.store import Store

_TTL = 86_400
# How many replies back the previous request is looked for: some turns may have gone to another model.
_LOOK_BACK = 3
# So many earlier requests keep their records, for a retry or an edit. Keeping all would take the square of the space.
_ANCESTORS = 4
# A checkpoint is a multiple of the step, and at least so many messages before a request's end.
_CHECKPOINT_STEP = 16
_CHECKPOINT_DEPTH = 12
_HASH = 8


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

    wanted: tuple[int, ...] = ()
    """The messages that the model has asked for or read again, oldest request first."""
    asks: int = 0
    requests: int = 0
    """How many have been abridged."""
    fetched: int = 0
    """Tokens that those have recalled, asked for or read again."""
    reread: int = 0
    """The part of that which was read again, and so stands twice in the history."""
    since_cut: int = 0
    """How many requests ago the last cut was."""
    reviewed: int = 0
    """The conversation's size when a cut was last weighed."""


@dataclass(frozen=True, slots=True)
class Previous:
    """The request that the present one continues."""

    time: float
    balance: Balance
    state: PolicyState
    plan: Plan | None
    """For the messages before `length`. None if what remains of it is no plan."""
    length: int
    """The present request's messages before this index are as they were."""
    same_head: bool = True
    """The tools and the leading system messages are as they were."""
    rewritten: int = 0
    """How many of its last messages have since changed, as with clients that add passages to the newest question."""
    ancestors: tuple[bytes, ...] = ()
    """The keys of its record and of those before it, newest first."""


@dataclass(frozen=True, slots=True)
class _Record:
    head: bytes
    head_length: int
    later_system: list[tuple[int, bytes]]
    length: int
    tail: list[bytes]
    """A short hash of each message from its checkpoint on."""
    time: float
    plan: Plan
    balance: Balance
    state: PolicyState
    ancestors: tuple[bytes, ...]


@dataclass(frozen=True)
class Lineage:
    """Where one request stands among those of its client, route and policy, which `scope` stands for."""

    conversation: Conversation
    scope: bytes = field(repr=False)
    schemas: Sequence[bytes]

    @cached_property
    def head(self) -> bytes:
        return digest(*self.schemas, *self.conversation.keys[: self.conversation.head])

    @cached_property
    def later_system(self) -> list[tuple[int, bytes]]:
        conversation = self.conversation
        return [(index, conversation.keys[index]) for index in conversation.indexes("s")[conversation.head :]]

    @cached_property
    def spoken(self) -> Sequence[int]:
        """The messages that identify a conversation: all but the system messages, which some clients keep changing."""
        conversation = self.conversation
        return conversation.indexes("uact") if self.later_system else range(conversation.head, len(conversation))

    @cached_property
    def _spoken_keys(self) -> list[bytes]:
        keys = self.conversation.keys
        return [keys[index] for index in self.spoken] if self.later_system else keys[self.conversation.head :]

    def hashes(self, start: int, stop: int) -> list[bytes]:
        return [key[:_HASH] for key in self._spoken_keys[start:stop]]

    def checkpoint_key(self, checkpoint: int) -> bytes:
        return digest(self.scope, b"checkpoint", b"".join(self._spoken_keys[:checkpoint]))

    def key(self, length: int) -> bytes:
        """For the request that had the first `length` of those. A lone message has only itself to go by."""
        return digest(self.scope, b"%d" % length, b"".join(self._spoken_keys[: max(length - 1, 1)]))


class PlanStore:
    def __init__(self, store: Store, capacity: int) -> None:
        """`capacity` is the bytes of records that are also held in memory."""
        self._records = RecordStore(store, "plan3", _Record, _TTL, capacity)
        self._checkpoints = RecordStore(store, "checkpoint1", bytes, _TTL, capacity // 8)

    def find(self, lineage: Lineage) -> Previous | None:
        """The newest request that this one continues. An edit or a retry continues the one before it."""
        shape = lineage.conversation.shape.replace("c", "a").replace("s", "")
        reply = len(shape)
        for _ in range(_LOOK_BACK):
            reply = shape.rfind("a", 0, reply)
            if reply <= 0:
                break
            key = lineage.key(reply)
            record = self._records.get(key)
            if record:
                return _previous(lineage, record, key)
        return self._find_by_checkpoint(lineage) if "a" in shape else None

    def _find_by_checkpoint(self, lineage: Lineage) -> Previous | None:
        length = len(lineage.spoken)
        for checkpoint in dict.fromkeys([_checkpoint(length), _checkpoint(length - _CHECKPOINT_STEP)]):
            key = self._checkpoints.get(lineage.checkpoint_key(checkpoint))
            record = self._records.get(key) if key else None
            if key and record and record.length < length:
                previous = _previous(lineage, record, key)
                # Otherwise it is another conversation with the same opening.
                if 2 * previous.rewritten <= record.length:
                    return previous
        return None

    def save(self, lineage: Lineage, request: Previous) -> None:
        """`request` describes the request of `lineage` as the next one will see it."""
        assert request.plan
        conversation = lineage.conversation
        length = len(lineage.spoken)
        record = _Record(
            lineage.head,
            conversation.head,
            lineage.later_system,
            length,
            lineage.hashes(_checkpoint(length), length),
            request.time,
            _without_text(request.plan),
            request.balance,
            request.state,
            request.ancestors[:_ANCESTORS],
        )
        key = lineage.key(length)
        self._records.put(key, record)
        if length > 1:
            self._checkpoints.put(lineage.checkpoint_key(_checkpoint(length)), key)
        stale = request.ancestors[_ANCESTORS:]
        if stale:
            self._records.delete(stale)


def _checkpoint(length: int) -> int:
    """In a short conversation it is after the first message, and a lone message has none before it."""
    return max((length - _CHECKPOINT_DEPTH) // _CHECKPOINT_STEP * _CHECKPOINT_STEP, 1 if length != 1 else 0)


def _without_text(plan: Plan) -> Plan:
    notes = [
        replace(note, summary=replace(note.summary, entities="", text="")) if note.summary else note
        for note in plan.notes
    ]
    return Plan(plan.kept, plan.tokens, "", tuple(notes), plan.excerpts, stubs=plan.stubs, tag=plan.tag)


def _previous(lineage: Lineage, record: _Record, key: bytes) -> Previous:
    conversation = lineage.conversation
    checkpoint = _checkpoint(record.length)
    same = [*map(eq, record.tail, lineage.hashes(checkpoint, record.length)), False].index(False)
    shared = checkpoint + same
    rewritten = record.length - shared
    length = lineage.spoken[shared] if rewritten else lineage.spoken[shared - 1] + 1
    shift = conversation.head - record.head_length
    later_system = {(index + shift, text) for index, text in record.later_system}
    length = min([length, *(index for index, _ in later_system.symmetric_difference(lineage.later_system))])
    state = record.state
    if state.wanted:
        state = replace(state, wanted=tuple(index + shift for index in state.wanted if index + shift < length))
    plan = None if shift else _first_part(record.plan, length)
    same_head = record.head == lineage.head
    return Previous(record.time, record.balance, state, plan, length, same_head, rewritten, (key, *record.ancestors))


def _first_part(plan: Plan, length: int) -> Plan | None:
    """What it forwarded before the message `length`. None if a note that stands for some of that is lost."""
    if plan.kept[-1] < length:
        return plan
    lost = [note for note in plan.notes if note.host >= length]
    notes = tuple(note for note in plan.notes if note.host < length)
    ends = [stop for note in notes for _, stop in note.covers] + [note.quoted[-1] + 1 for note in notes if note.quoted]
    if any(note.kind in ("outline", "summary") for note in lost) or max(ends, default=0) > length:
        return None
    return replace(
        plan,
        kept=plan.kept[: bisect_left(plan.kept, length)],
        notes=notes,
        excerpts=tuple(cut for cut in plan.excerpts if cut.index < length),
        stubs={index: tokens for index, tokens in plan.stubs.items() if index < length},
    )
