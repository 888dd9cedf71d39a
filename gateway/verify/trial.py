"""Each sample answered three times and judged, within a limit on spending, and with nothing paid for twice."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar
from uuid import uuid4

import msgspec

from gateway import jsonio
from gateway.apis import CHAT
from gateway.config.policy import Policy
from gateway.conversation import digest
from gateway.errors import WinnowError
from gateway.models.model import Model
from gateway.replay.engine import Destination
from gateway.replay.transcripts import SavedRequest
from gateway.search import tokens
from gateway.verify.client import Answer, Client, FellBack, Refused, Stopped
from gateway.verify.judging import Judgement, compare, judge_prompt, read_judgements
from gateway.verify.samples import Sample, output_field

# For the estimate: the tokens of an answer whose like the log does not have, and of a judge's reply.
USUAL_OUTPUT = 500
# Changes when what is stored does.
_FORMAT = b"1"
_PER_MILLION = 1e6

T = TypeVar("T")
Arm = Literal["whole", "again", "pruned", "judge"]


@dataclass(frozen=True)
class Case:
    """A sample with its answers."""

    sample: Sample
    whole: Answer
    again: Answer
    pruned: Answer | None
    """None if the provider refused what was forwarded."""
    again_judged: Judgement
    pruned_judged: Judgement


@dataclass(frozen=True)
class Dropped:
    """A sample that counts for nothing."""

    kind: Literal["went whole", "failed", "unjudged", "over the cost limit"]
    cause: str = ""
    case: Case | None = None
    """The answers that the judge failed on, which the user can still read."""


class Journal:
    """Every answer that was paid for, a file each, under a digest of what was asked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def prepare(self) -> None:
        """Fails before any money is spent, if answers could not be kept."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._write("check", b"").unlink(missing_ok=True)
        except OSError as error:
            raise WinnowError(
                f"{self._folder}: answers cannot be kept here ({error.strerror}). Set WINNOW_HOME."
            ) from None

    def get(self, key: bytes) -> Answer | None:
        try:
            return msgspec.json.decode((self._folder / f"{key.hex()}.json").read_bytes(), type=Answer)
        except (OSError, ValueError):
            return None

    def put(self, key: bytes, answer: Answer) -> None:
        try:
            self._write(f"{key.hex()}.json", msgspec.json.encode(answer))
        except OSError as error:
            raise WinnowError(f"{self._folder}: an answer could not be kept ({error.strerror}).") from None

    def _write(self, name: str, data: bytes) -> Path:
        draft = self._folder / uuid4().hex
        draft.write_bytes(data)
        return draft.replace(self._folder / name)


class Purse:
    """A call is made only if the limit allows for the most that it and the calls under way may cost."""

    def __init__(self, limit: float | None) -> None:
        self.spent = 0.0
        self.calls = 0
        self._limit = limit
        self._reserved: list[float] = []
        self._changed = threading.Condition()

    def reserve(self, most: float) -> None:
        with self._changed:
            while self._limit is not None and self.spent + sum(self._reserved) + most > self._limit:
                if not self._reserved:
                    raise Stopped("the next call might pass --max-cost")
                self._changed.wait()
            self._reserved.append(most)

    def settle(self, most: float, cost: float | None) -> None:
        """`cost` is None if the call got no answer."""
        with self._changed:
            self._reserved.remove(most)
            if cost is not None:
                self.spent += cost
                self.calls += 1
            self._changed.notify_all()


def price(model: Model, prompt: int, output: int) -> float:
    """With no help from the prompt cache. `prompt` is as Winnow counts it. A price that is unknown counts as zero."""
    size = prompt * model.scale
    rate = model.rate(size)
    write = max(model.cache.write, 1) if model.cache else 1
    dollars = size * write * rate.input * (model.price or 0)
    dollars += output * rate.output * (model.output_price or 0)
    return dollars / _PER_MILLION


@dataclass(frozen=True)
class _Call:
    arm: Arm
    destination: Destination
    request: SavedRequest
    prompt: int
    key: bytes


@dataclass(frozen=True)
class Trial:
    destination: Destination
    judge: Destination
    policy: Policy
    max_output: int
    judge_max_output: int
    journal: Journal
    purse: Purse

    def estimate(self, sample: Sample) -> tuple[int, float]:
        """How many calls the sample still needs at most, and about what they will cost."""
        output = min(sample.request.output_tokens or USUAL_OUTPUT, self.max_output)
        calls = self._calls(sample)
        pruned, whole, again = [self.journal.get(call.key) for call in calls]
        if pruned and not pruned.record.tokens_saved and not pruned.record.asks:
            return 0, 0.0
        if pruned and whole and again:
            settled = not str(whole) or (compare(whole, again) and compare(whole, pruned))
            judging = self._judging(sample, str(whole), [str(again), str(pruned)])
            calls = [] if settled else [judging]
        else:
            unknown = " the" * output
            calls.append(self._judging(sample, unknown, [unknown, unknown]))
        due = [call for call in calls if not self.journal.get(call.key)]
        return len(due), sum(price(call.destination.model, call.prompt, output) for call in due)

    def run(
        self, client: Client, samples: Sequence[Sample], concurrency: int, advance: Callable[[], object]
    ) -> list[Case | Dropped]:
        """On an error or Ctrl+C, the calls under way are finished and kept, since they will be charged for."""
        with ThreadPoolExecutor(concurrency) as pool:
            futures = [pool.submit(self._attempt, client, sample) for sample in samples]
            try:
                for future in as_completed(futures):
                    future.result()
                    advance()
            finally:
                client.stopping.set()
                pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]

    def _attempt(self, client: Client, sample: Sample) -> Case | Dropped:
        try:
            return self._case(client, sample)
        except (Refused, FellBack) as error:
            return Dropped("failed", str(error))
        except Stopped as error:
            return Dropped("over the cost limit", str(error))

    def _case(self, client: Client, sample: Sample) -> Case | Dropped:
        for_pruned, for_whole, for_again = self._calls(sample)
        try:
            pruned = self._answer(client, for_pruned, sample)
        except Refused as error:
            # If the whole request is answered, then it was pruning that cost the user an answer.
            pruned = None
            pruned_judged: Judgement | None = Judgement(False, f"The pruned request failed: {error}")
        if pruned and not pruned.record.tokens_saved and not pruned.record.asks:
            return Dropped("went whole")
        whole = self._answer(client, for_whole, sample)
        if not str(whole):
            return Dropped("failed", "the first whole answer was empty; a higher --max-output may help")
        again = self._answer(client, for_again, sample)
        again_judged = compare(whole, again)
        if pruned:
            pruned_judged = compare(whole, pruned)
        if again_judged is None or pruned_judged is None:
            judged = self._judge(client, sample, whole, [str(again), str(pruned or "")])
            if isinstance(judged, Dropped):
                unknown = Judgement(False, "The judge gave no verdict.")
                case = Case(sample, whole, again, pruned, again_judged or unknown, pruned_judged or unknown)
                return replace(judged, case=case)
            again_judged = again_judged or judged[0]
            pruned_judged = pruned_judged or judged[1]
        return Case(sample, whole, again, pruned, again_judged, pruned_judged)

    def _judge(self, client: Client, sample: Sample, whole: Answer, others: list[str]) -> list[Judgement] | Dropped:
        try:
            reply = self._answer(client, self._judging(sample, str(whole), others), sample)
        except (Refused, FellBack) as error:
            return Dropped("unjudged", str(error))
        judgements = read_judgements(reply.text)
        if judgements is None:
            return Dropped("unjudged", "the judge did not reply with the JSON that it was asked for")
        return _shuffled(sample, judgements)

    def _calls(self, sample: Sample) -> list[_Call]:
        """The pruned one comes first: if the gateway forwards it whole after all, the others are not needed."""
        request = sample.request
        planned = sample.pruned
        route = _route(self.destination)
        body = request.body()
        forwarded = request.wire.render(planned.request, planned.rewrite, planned.request.model, False)
        pruned_key = digest(_FORMAT, b"pruned", route, body, forwarded, self.policy.fingerprint)
        total = planned.conversation.total
        return [
            _Call("pruned", self.destination, request, planned.plan.tokens, pruned_key),
            _Call("whole", self.destination, request, total, digest(_FORMAT, b"whole", route, body)),
            _Call("again", self.destination, request, total, digest(_FORMAT, b"again", route, body)),
        ]

    def _judging(self, sample: Sample, reference: str, others: list[str]) -> _Call:
        target = self.judge.target
        messages = judge_prompt(sample.pruned.conversation, reference, _shuffled(sample, others))
        fields = {output_field(CHAT, target): jsonio.dumps(self.judge_max_output)}
        request = SavedRequest(sample.request.place, CHAT.name, target.name, fields, list(map(jsonio.dumps, messages)))
        prompt = sum(tokens.count(message["content"]) for message in messages)
        key = digest(_FORMAT, b"judge", _route(self.judge), request.body(), sample.lot)
        return _Call("judge", self.judge, request, prompt, key)

    def _answer(self, client: Client, call: _Call, sample: Sample) -> Answer:
        answer = self.journal.get(call.key)
        if answer:
            return answer
        model = call.destination.model
        most = price(model, call.prompt, self.judge_max_output if call.arm == "judge" else self.max_output)
        if call.arm == "pruned":
            # The model may ask for what it lacks, and end by being sent everything.
            most += price(model, sample.pruned.conversation.total, 0)
        self.purse.reserve(most)
        cost = None
        try:
            answer = self._ask(client, call, sample)
            cost = _cost(model, answer)
        finally:
            self.purse.settle(most, cost)
        self.journal.put(call.key, answer)
        return answer

    def _ask(self, client: Client, call: _Call, sample: Sample) -> Answer:
        if call.arm != "pruned":
            return client.answer(call.request)
        if sample.earlier:
            client.hold(sample.earlier, seconds_ago=sample.pruned.options.time - sample.earlier.options.time)
        return client.answer(call.request, self.policy.name, self.destination.budget)


def _shuffled(sample: Sample, pair: list[T]) -> list[T]:
    """By the toss of a coin that is the sample's own, so doing it twice restores the order."""
    return pair[::-1] if sample.lot[-1] % 2 else pair


def _route(destination: Destination) -> bytes:
    target = destination.target
    return jsonio.dumps([target.base_url, target.provider, target.model])


def _cost(model: Model, answer: Answer) -> float:
    record = answer.record
    output = answer.output_tokens if answer.output_tokens is not None else tokens.count(str(answer))
    rate = model.rate(record.prompt_tokens or record.tokens_out)
    for_output = output * rate.output * (model.output_price or 0) / _PER_MILLION
    return (record.cost or 0) + record.discarded_cost + for_output
