"""Which turns are put to the model: a random few of those that the policy would have pruned."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gateway.config.policy import Policy
from gateway.conversation import digest
from gateway.engine import Engine, Pruned
from gateway.errors import ContextOverflow
from gateway.proxy.access import ANONYMOUS, scope_of
from gateway.replay.destinations import Destination
from gateway.replay.engine import Turn, turns
from gateway.replay.files import Corpus
from gateway.replay.transcripts import SavedRequest, Transcript
from gateway.verify.requests import resendable


@dataclass(frozen=True)
class Sample:
    request: SavedRequest
    turn: int
    """Its number among its conversation's requests, from 1."""
    pruned: Pruned
    """What the gateway is expected to forward."""
    earlier: Pruned | None
    """The turn before, whose plan a running gateway would hold."""
    lot: bytes
    """Random, but the same in every run. The lowest are drawn, so a larger sample includes a smaller one."""


@dataclass
class Population:
    """The turns that samples are drawn from."""

    requests: int = 0
    pruned: int = 0
    too_long: int = 0
    """The model cannot take them whole, or they cannot be cut to the budget: there is nothing to compare."""


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    destination: Destination
    policy: Policy
    max_output: int
    advance: Callable[[], object]

    def draw(self, corpus: Corpus, size: int) -> tuple[list[Sample], Population]:
        population = Population()
        samples = heapq.nsmallest(size, self._candidates(corpus, population), key=lambda sample: sample.lot)
        return samples, population

    def _candidates(self, corpus: Corpus, population: Population) -> Iterator[Sample]:
        """A request that is in the files twice counts once, since its two samples would not be independent."""
        capacity = self.destination.model.capacity(self.max_output)
        seen = set()
        for transcript in corpus.transcripts:
            earlier = None
            for number, (turn, pruned) in enumerate(self._planned(transcript), 1):
                lot = digest(*(message.key for message in turn.request.messages))
                if lot not in seen:
                    seen.add(lot)
                    population.requests += 1
                    if pruned is None or (capacity is not None and pruned.conversation.total > capacity):
                        population.too_long += 1
                    elif pruned.plan.changes(pruned.conversation):
                        population.pruned += 1
                        yield Sample(turn.saved, number, pruned, earlier, lot)
                earlier = pruned

    def _planned(self, transcript: Transcript) -> Iterator[tuple[Turn, Pruned | None]]:
        """Every turn in order and at its own time, since each plan depends on those before. None if it is refused."""
        destination = self.destination
        requests = list(resendable(transcript.requests, destination.target, self.max_output))
        scope = scope_of(ANONYMOUS, destination.target.name)
        for turn in turns(self.engine, Transcript(requests), lambda _: destination, gap=None):
            options = replace(destination.options(self.policy, turn.time), scope=scope)
            try:
                pruned = self.engine.plan(turn.request, options)
            except ContextOverflow:
                yield turn, None
            else:
                self.engine.settle(pruned, None)
                yield turn, pruned
            self.advance()
