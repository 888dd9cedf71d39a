"""What a plan costs against the provider's prompt cache, and what the request would have cost without Winnow."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import eq

from gateway.conversation import Conversation, MarkField, Plan
from gateway.models.model import Bill, Model, PromptCache, Rate, Usage
from gateway.state.plans import Balance, Previous

# After this many misses in a row the cache is taken for absent, and tried again once in so many turns.
_MISSES = 2
_RETRY_EVERY = 8
# A hit or a miss on fewer tokens of history than this is lost in the rounding of the provider's count.
_TELLING = 256
_PAUSES_KEPT = 16
_PER_MILLION = 1e6


@dataclass(frozen=True, slots=True)
class Pause:
    """A wait between two requests that the cache may or may not have outlasted, and what the usage then showed."""

    seconds: float
    hit: bool


@dataclass(frozen=True)
class Ledger:
    """Costs are in tokens at the base input price."""

    conversation: Conversation
    model: Model
    previous: Previous | None = None
    age: float = 0.0
    """Seconds since the previous request."""
    client_marks: bool = False
    """The client sets cache breakpoints itself."""
    service_tier: str = ""
    pauses: Sequence[Pause] = ()
    """The latest in any conversation of this client on this route. Needed only while `in_doubt`."""

    @cached_property
    def balance(self) -> Balance:
        return self.previous.balance if self.previous else Balance()

    @cached_property
    def cold(self) -> str:
        """Why the provider will not have the previous request, if it will not."""
        if not self.model.cache:
            return "no prompt cache"
        if not self.previous:
            return "no earlier plan"
        if not self.previous.same_head:
            return "system prompt or tools changed"
        if self.age > self._lifetime(self.model.cache) or self.previous.time < self.model.loaded_at:
            return "cache expired"
        if self.balance.misses >= _MISSES and self.balance.misses % _RETRY_EVERY:
            return "cache keeps missing"
        return ""

    @property
    def in_doubt(self) -> bool:
        """The pause is longer than the provider promises to keep a prefix, but not longer than it may."""
        cache = self.model.cache
        return cache is not None and cache.max_ttl is not None and cache.ttl < self.age <= cache.max_ttl

    def _lifetime(self, cache: PromptCache) -> float:
        """The longest pause that a prefix may outlast. One miss may be chance, so it takes two to shorten this."""
        if cache.max_ttl is None:
            return cache.ttl
        longest_hit = max((pause.seconds for pause in self.pauses if pause.hit), default=0)
        misses = sorted(pause.seconds for pause in self.pauses if pause.seconds > longest_hit)
        return math.nextafter(misses[1], 0) if len(misses) > 1 else cache.max_ttl

    @cached_property
    def _head(self) -> int:
        return self.conversation.overhead + sum(self.conversation.tokens[: self.conversation.head])

    def shared(self, plan: Plan) -> tuple[int, int]:
        """How many of the plan's messages, and how many tokens, the provider will find in its cache."""
        return (0, 0) if self.cold else self._reusable(plan)

    def _reusable(self, plan: Plan) -> tuple[int, int]:
        """The same, had no time passed."""
        cache = self.model.cache
        before = self.previous
        if not (cache and before and before.same_head):
            return 0, 0
        messages, tokens = self._overlap(plan, before)
        if cache.at_breakpoints and not self._extends(messages):
            # The only breakpoint short of the previous request's end is the one after its system prompt.
            head_marked = self.client_marks or (self.balance.cut and cache.takes_marks)
            return (self.conversation.head, self._head) if head_marked else (0, 0)
        return messages, tokens

    def _extends(self, shared_messages: int) -> bool:
        """Whether a plan that shares that many messages with the previous request shares them all."""
        before = self.previous
        return bool(before and before.plan and shared_messages == len(before.plan.kept))

    def _overlap(self, plan: Plan, before: Previous) -> tuple[int, int]:
        """How many of the plan's messages, and how many tokens, open the previous request too."""
        old = before.plan
        if not old:
            return self.conversation.head, self._head
        stop = _first_change(old, plan, len(self.conversation))
        kept = plan.kept[: bisect_left(plan.kept, stop)]
        last = kept[-1] if kept else -1
        sizes = self.conversation.tokens
        tokens = self.conversation.overhead + self.conversation.size(kept)
        tokens += sum(note.tokens for note in plan.notes[: len(old.notes)] if note.host <= last)
        tokens -= sum(sizes[cut.index] - cut.tokens for cut in plan.excerpts if cut.index <= last)
        tokens -= sum(sizes[index] - stub for index, stub in plan.stubs.items() if index <= last)
        return len(kept), tokens

    def rate(self, tokens: float) -> float:
        """The multiple of the base input price at which a prompt of that many tokens is billed."""
        return self._rate(tokens).input

    def _rate(self, tokens: float) -> Rate:
        return self.model.rate(tokens * self.model.scale, self.service_tier)

    def price(self, tokens: float, cached: float) -> float:
        """Of a prompt whose first `cached` tokens are read from the cache, and the rest written to it."""
        return self._price(tokens, cached, self._rate(tokens))

    def _price(self, tokens: float, cached: float, rate: Rate) -> float:
        cache = self.model.cache
        if not cache:
            return tokens * rate.input
        if cached < cache.minimum:
            cached = 0
        return cached * cache.read * rate.read + (tokens - cached) * cache.write * rate.input

    def cost(self, plan: Plan) -> float:
        return self.price(plan.tokens, self.shared(plan)[1])

    @cached_property
    def direct(self) -> float:
        """Of the client's own request."""
        total = self.conversation.total
        return self._direct(total, self._direct_cached(warm=not self.cold), self._rate(total))

    def _direct(self, tokens: float, cached: float, rate: Rate) -> float:
        if self.model.cache and self.model.cache.opt_in and not self.client_marks:
            return tokens * rate.input
        return self._price(tokens, cached, rate)

    def _direct_cached(self, warm: bool) -> int:
        """The tokens of the client's own request that the cache would hold."""
        conversation = self.conversation
        before = self.previous
        if not warm or self._client_defeats_cache:
            return 0
        # With no record of it, the previous request is taken to have ended before the newest reply.
        newest_reply = max(conversation.shape.rfind("a"), conversation.shape.rfind("c"), conversation.head)
        return conversation.total - sum(conversation.tokens[before.length if before else newest_reply :])

    @property
    def _client_defeats_cache(self) -> bool:
        """It has rewritten the message on which its previous request's only breakpoint stood."""
        cache = self.model.cache
        before = self.previous
        return bool(cache and cache.at_breakpoints and before and before.rewritten and not self.client_marks)

    def breakpoints(self, plan: Plan, steady: bool) -> list[int]:
        """The kept messages to mark, for a cache that needs it. `steady` says that the policy will extend this plan."""
        cache = self.model.cache
        if not cache or not self._needs_marks(cache, plan):
            return []
        messages, tokens = self.shared(plan)
        ends = []
        if self._head >= cache.minimum:
            ends.append(self.conversation.head)
        if tokens >= cache.minimum:
            ends.append(messages)
        before = self.previous
        if before and before.plan and (steady or self._extends(messages)):
            if before.rewritten:
                ends.append(max(len(plan.kept) - before.rewritten, 0))
            elif cache.opt_in:  # The other kind marks a request's end by itself.
                ends.append(len(plan.kept))
        return sorted({plan.kept[end - 1] for end in ends if end})

    def _needs_marks(self, cache: PromptCache, plan: Plan) -> bool:
        if plan.tokens < cache.minimum or not cache.takes_marks:
            return False
        if cache.at_breakpoints:
            return plan.changes(self.conversation) or self._client_defeats_cache
        # An opt-in write costs extra, so it waits until a prefix has repeated.
        if not cache.opt_in or self.cold:
            return False
        return plan.changes(self.conversation) or not self.client_marks

    @property
    def mark(self) -> MarkField:
        cache = self.model.cache
        return "prompt_cache_breakpoint" if cache and cache.at_breakpoints else "cache_control"

    @property
    def mark_ttl(self) -> float | None:
        """The longer lifetime, if the route asks for it. Among a client's marks, Winnow's take theirs."""
        cache = self.model.cache
        if cache and cache.opt_in and cache.write == cache.long_write and not self.client_marks:
            return cache.long_ttl
        return None

    def settle(self, plan: Plan, marked: bool, usage: Usage | None) -> tuple[Bill, Balance]:
        """`marked` says that Winnow set breakpoints."""
        model = self.model
        old = self.balance
        scale = self._scale(plan, usage)
        prompt = usage.prompt if usage else plan.tokens * scale
        tier = (usage.service_tier if usage else None) or self.service_tier
        spent = self._spent(plan, marked, usage, prompt, model.rate(prompt, tier))
        hit = self._hit(plan, marked, usage)
        changed = plan.changes(self.conversation)
        direct = spent
        # After a cut, a request that goes whole misses the cache where the client's own would not have.
        if marked or changed or old.cut:
            whole = prompt + (self.conversation.total - plan.tokens) * scale
            direct = self._direct(whole, self._cached_without(whole, scale, hit, usage), model.rate(whole, tier))
        balance = Balance(old.spent + spent / scale, old.direct + direct / scale, self._misses(hit), old.cut or changed)
        if model.price is None:
            return Bill(), balance
        measured = usage is not None and (usage.cached is not None or not model.cache)
        return Bill(spent * model.price / _PER_MILLION, direct * model.price / _PER_MILLION, measured), balance

    def pauses_after(self, plan: Plan, marked: bool, usage: Usage | None) -> list[Pause] | None:
        """`pauses` with this request's own, if its usage shows whether the cache outlasted it."""
        hit = self._hit(plan, marked, usage) if self.in_doubt else None
        if hit is None:
            return None
        return [*self.pauses, Pause(self.age, hit)][-_PAUSES_KEPT:]

    def _scale(self, plan: Plan, usage: Usage | None) -> float:
        """The model's own errs on the high side, which would flatter the saving."""
        if not usage:
            return self.model.scale
        return min(self.model.scale, max(1, usage.prompt / plan.tokens))

    def _caches(self, marked: bool) -> bool:
        cache = self.model.cache
        return cache is not None and (marked or self.client_marks or not cache.opt_in)

    def _spent(self, plan: Plan, marked: bool, usage: Usage | None, prompt: float, rate: Rate) -> float:
        cache = self.model.cache
        caches = self._caches(marked)
        if not (cache and usage and usage.cached is not None):
            if not caches:
                return prompt * rate.input
            share = min(1, self.shared(plan)[1] / max(plan.tokens, 1))
            return self._price(prompt, prompt * share, rate)
        fresh = usage.prompt - usage.cached
        written = usage.written
        if written is None:
            written = fresh if caches else 0
        writing = written * cache.write
        if cache.long_write and usage.written_long:
            writing += usage.written_long * (cache.long_write - cache.write)
        return usage.cached * cache.read * rate.read + (writing + fresh - written) * rate.input

    def _hit(self, plan: Plan, marked: bool, usage: Usage | None) -> bool | None:
        """Whether the provider still had this conversation's history. None if the usage does not show it.

        A cached system prompt shows nothing, since other conversations keep that warm.
        """
        cache = self.model.cache
        if not (cache and usage and usage.cached is not None and self._caches(marked)):
            return None
        # Where the provider's count and Winnow's disagree, the reading that favours a hit is taken.
        scale = min(self._scale(plan, usage), usage.prompt / plan.tokens)
        found = usage.cached / scale - self._head
        messages, reusable = self._reusable(plan)
        # An opt-in cache holds only what was marked, so after a cut it may miss a prefix that has not changed.
        due = self._extends(messages) or not cache.opt_in
        if due and reusable >= max(self._head, cache.minimum) + _TELLING:
            return found > (reusable - self._head) / 2
        return True if found >= _TELLING else None

    def _cached_without(self, whole: float, scale: float, hit: bool | None, usage: Usage | None) -> float:
        """The model's tokens of the client's own request that would have been cached. Doubt counts as a hit."""
        cached = self._direct_cached(warm=not self.cold if hit is None else hit)
        if cached:
            return whole - (self.conversation.total - cached) * scale
        if usage and usage.cached and not self._client_defeats_cache:
            return min(usage.cached, whole)
        return 0

    def _misses(self, hit: bool | None) -> int:
        misses = self.balance.misses
        if hit:
            return 0
        if misses >= _MISSES:
            return misses + 1
        cache = self.model.cache
        unexpected = hit is False and cache is not None and self.age <= cache.ttl
        return misses + 1 if unexpected else misses


def _first_change(old: Plan, new: Plan, end: int) -> int:
    """The first message that `new` forwards differently from `old`, or forwards though `old` did not."""
    changes = [end]
    same = len(old.kept)
    if new.kept[:same] != old.kept:
        same = [*map(eq, old.kept, new.kept), False].index(False)
    changes += new.kept[same : same + 1]
    changes += [cut.index for cut in set(old.excerpts) ^ set(new.excerpts)]
    changes += old.stubs.keys() ^ new.stubs.keys()
    known = len(old.notes)
    differing = new.notes[known:] if new.notes[:known] == old.notes else set(old.notes) ^ set(new.notes)
    if old.tag != new.tag:
        differing = new.notes
    changes += [note.host + 1 if note.after else note.host for note in differing]
    return min(changes)
