"""What a plan costs against the provider's prompt cache, and what the request would have cost without Winnow."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from operator import eq

from gateway.conversation import Conversation, Plan
from gateway.models.model import Bill, Model, Usage
from gateway.state.plans import Balance, Precedent

# After this many misses in a row the cache is taken for absent, and tried again once in so many turns.
_MISSES = 2
_RETRY_EVERY = 8


@dataclass(frozen=True)
class Ledger:
    """Costs are in tokens at the plain input price."""

    conversation: Conversation
    model: Model
    precedent: Precedent | None = None
    age: float = 0.0
    """Seconds since the precedent."""
    client_marks: bool = False
    """The client asks for caching itself, where it is opt-in."""

    @cached_property
    def balance(self) -> Balance:
        return self.precedent.account.balance if self.precedent else Balance()

    @cached_property
    def cold(self) -> str:
        """Why the provider will not have the previous request, if it will not."""
        if not self.model.cache:
            return "no prompt cache"
        if not self.precedent:
            return "no earlier plan"
        if not self.precedent.same_head:
            return "system prompt or tools changed"
        if self.age > self.model.cache.ttl:
            return "cache expired"
        if self.balance.misses >= _MISSES and self.balance.misses % _RETRY_EVERY:
            return "cache keeps missing"
        return ""

    @cached_property
    def _head(self) -> int:
        return self.conversation.overhead + sum(self.conversation.tokens[: self.conversation.head])

    def shared(self, plan: Plan) -> tuple[int, int]:
        """How many of the plan's messages, and how many tokens, open the previous request too."""
        if self.cold or not self.precedent:
            return 0, 0
        if not (old := self.precedent.plan):
            return self.conversation.head, self._head
        stop = len(self.conversation)
        if plan.excerpts != old.excerpts:
            stop = min([stop, *(cut.index for cut in set(old.excerpts) ^ set(plan.excerpts))])
        known = len(old.notes)
        differing = plan.notes[known:] if plan.notes[:known] == old.notes else set(old.notes) ^ set(plan.notes)
        stop = min([stop, *(note.host + note.after for note in differing)])
        same = len(old.kept)
        if plan.kept[:same] != old.kept:
            same = [*map(eq, old.kept, plan.kept), False].index(False)
        kept = plan.kept[: min(same, bisect_left(plan.kept, stop))]
        last, sizes = kept[-1] if kept else -1, self.conversation.tokens
        notes = sum(note.tokens for note in plan.notes if note.host <= last and note.host + note.after < stop)
        cuts = sum(sizes[cut.index] - cut.tokens for cut in plan.excerpts if cut.index <= last)
        return len(kept), self.conversation.overhead + self.conversation.size(kept) + notes - cuts

    def price(self, tokens: float, cached: float) -> float:
        cache = self.model.cache
        if not cache:
            return tokens
        cached = cached if cached >= cache.minimum else 0
        return cached * cache.read + (tokens - cached) * cache.write

    def cost(self, plan: Plan) -> float:
        return self.price(plan.tokens, self.shared(plan)[1])

    @cached_property
    def direct(self) -> float:
        """Of the client's own request."""
        return self._direct(self.conversation.total, 1.0, hit=True)

    def _direct(self, tokens: float, scale: float, hit: bool) -> float:
        if self.model.cache and self.model.cache.opt_in and not self.client_marks:
            return tokens
        if self.cold or not hit or not self.precedent:
            return self.price(tokens, 0)
        if self.precedent.trimmed:
            return self.price(tokens, self._head * scale)
        return self.price(tokens, tokens - sum(self.conversation.tokens[self.precedent.length :]) * scale)

    def breakpoints(self, plan: Plan, steady: bool) -> list[int]:
        """Where an opt-in cache should be written. `steady` says that the policy will extend this plan."""
        cache, before = self.model.cache, self.precedent
        if not (cache and cache.opt_in and before) or self.cold or plan.tokens < cache.minimum:
            return []
        if self.client_marks and not plan.changes(self.conversation):
            return []
        messages, tokens = self.shared(plan)
        ends = [self.conversation.head] if self._head >= cache.minimum else []
        ends += [messages] if tokens >= cache.minimum else []
        if (steady and before.plan) or (before.plan and messages == len(before.plan.kept)):
            ends.append(len(plan.kept) - before.rewritten)
        return sorted({plan.kept[end - 1] for end in ends if end})

    def settle(self, plan: Plan, marked: bool, usage: Usage | None) -> tuple[Bill, Balance]:
        """`marked` says that Winnow set breakpoints."""
        cache, misses = self.model.cache, self.balance.misses
        # The model's scale errs on the high side, which would flatter the saving.
        scale = min(self.model.scale, max(1, usage.prompt / plan.tokens)) if usage else self.model.scale
        caching = cache is not None and (marked or self.client_marks or not cache.opt_in)
        expected = self.shared(plan)[1] if caching else 0
        prompt = usage.prompt if usage else plan.tokens * scale
        spent = self.price(prompt, min(prompt, expected * prompt / max(plan.tokens, 1))) if caching else prompt
        hit, reported = True, usage.cached if usage else None
        if cache and usage and reported is not None:
            written = usage.written if usage.written is not None else (prompt - reported) * caching
            spent = reported * cache.read + written * cache.write + (prompt - reported - written)
            if expected >= max(cache.minimum, 1) * 2 or misses >= _MISSES:
                hit = reported > expected * scale / 2 and reported > 0
                misses = 0 if hit else misses + 1
        elif misses >= _MISSES:
            misses += 1
        direct, changed = spent, plan.changes(self.conversation)
        # After a cut, a request that goes whole misses the cache where the client's own would not have.
        if marked or changed or self.balance.cut:
            direct = self._direct(prompt + (self.conversation.total - plan.tokens) * scale, scale, hit)
        old, dollars = self.balance, self.model.price
        measured = usage is not None and (reported is not None or not cache)
        bill = Bill() if dollars is None else Bill(spent * dollars / 1e6, direct * dollars / 1e6, measured)
        return bill, Balance(old.spent + spent / scale, old.direct + direct / scale, misses, old.cut or changed)
