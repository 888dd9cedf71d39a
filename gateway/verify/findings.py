"""What a trial found: as JSON, and from that as text or as one HTML page."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from string import Template

from gateway.audit.explanation import verdicts
from gateway.audit.record import pack_ranges
from gateway.audit.wording import counted, dollars, money_saved, percent, printable, table
from gateway.replay.engine import PolicyOutcome
from gateway.verify.judging import Estimate, Verdict, conclude, difference, middle_cut, share
from gateway.verify.samples import Population
from gateway.verify.trial import Case, Dropped, Trial

WORST_CASES = 10
_WORST_IN_TEXT = 3
_LIKELIEST = 3
_LINE = 94
_QUESTION = 800
_MESSAGE = 2000
_WORD = re.compile(r"\w{4,}|\d+")
_DROPPED = {
    "went whole": "the gateway forwarded them whole after all",
    "failed": "they got no answer to compare with",
    "unjudged": "the judge gave no verdict",
    "over the cost limit": "--max-cost was reached",
}


@dataclass(frozen=True)
class LeftOut:
    """A message that the model did not get in full."""

    index: int
    role: str
    got: str
    text: str
    overlap: float
    """Its words that are in the first whole answer and not in the pruned one, each weighted by its rarity."""


@dataclass(frozen=True)
class BadCase:
    place: str
    turn: int
    question: str
    whole: str
    whole_again: str
    pruned: str
    reason: str
    whole_again_as_good: bool
    asks: int
    left_out: list[LeftOut]


@dataclass(frozen=True)
class Saving:
    tokens_in: int
    """Of the samples, as are the tokens out."""
    tokens_out: int
    bill_without: float | None
    """Of all the conversations, as `replay` estimates it, like the dollars saved."""
    saved: float | None


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    summary: str
    model: str
    judge: str
    policy: str
    population: Population
    samples: int
    pruned_agreement: Estimate | None
    whole_agreement: Estimate | None
    difference: Estimate | None
    samples_that_asked: int
    dropped: dict[str, int]
    first_failure: str | None
    saving: Saving
    calls: int
    spent: float | None
    worst_cases: list[BadCase]


def findings(
    trial: Trial, population: Population, results: Sequence[Case | Dropped], replayed: PolicyOutcome | None
) -> Findings:
    policy = trial.policy.name
    cases = [result for result in results if isinstance(result, Case)]
    dropped = [result for result in results if isinstance(result, Dropped)]
    kinds = Counter(str(each.kind) for each in dropped)
    pruned = [case.pruned_judged.as_good for case in cases]
    whole = [case.again_judged.as_good for case in cases]
    verdict, summary = conclude(pruned, whole, kinds["unjudged"])
    if not population.pruned and population.too_long and trial.policy.algorithm != "off":
        summary = "Cannot tell: the turns that need pruning are too long for the model, or for the budget."
    elif not population.pruned:
        verdict = "prunes nothing"
        summary = f"The policy {policy} prunes nothing in these conversations, so it cannot change an answer."
    records = [case.pruned.record for case in cases if case.pruned]
    # Where the model agrees with itself, pruning is the likelier cause.
    ranked = sorted(cases, key=lambda case: not case.again_judged.as_good)
    ranked += [each.case for each in dropped if each.case]
    bad = [case for case in ranked if not case.pruned_judged.as_good]
    return Findings(
        verdict=verdict,
        summary=summary,
        model=trial.destination.target.name,
        judge=trial.judge.target.name,
        policy=policy,
        population=population,
        samples=len(cases),
        pruned_agreement=share(pruned) if cases else None,
        whole_agreement=share(whole) if cases else None,
        difference=difference(pruned, whole) if cases else None,
        samples_that_asked=len([record for record in records if record.asks]),
        dropped=dict(kinds),
        first_failure=next((each.cause for each in dropped if each.kind in ("failed", "unjudged")), None),
        saving=Saving(
            tokens_in=sum(record.tokens_in for record in records),
            tokens_out=sum(record.tokens_out for record in records),
            bill_without=replayed.bill_without if replayed else None,
            saved=replayed.saved if replayed else None,
        ),
        calls=trial.purse.calls,
        spent=None if trial.destination.model.price is None else trial.purse.spent,
        worst_cases=list(map(_bad_case, bad[:WORST_CASES])),
    )


def _bad_case(case: Case) -> BadCase:
    conversation = case.sample.pruned.conversation
    return BadCase(
        place=case.sample.request.place,
        turn=case.sample.turn,
        question=middle_cut(conversation.messages[conversation.question].text, _QUESTION),
        whole=str(case.whole),
        whole_again=str(case.again),
        pruned=str(case.pruned or ""),
        reason=case.pruned_judged.reason,
        whole_again_as_good=case.again_judged.as_good,
        asks=case.pruned.record.asks if case.pruned else 0,
        left_out=list(_left_out(case)),
    )


def _left_out(case: Case) -> Iterator[LeftOut]:
    """By the gateway's own record of its last call, so what the model asked for and got is not here."""
    if not (case.pruned and case.pruned.record.plan):
        return
    messages = case.sample.pruned.conversation.messages
    lost = _words(str(case.whole)) - _words(str(case.pruned))
    found = [lost & _words(message.text) for message in messages]
    holders = Counter(word for words in found for word in words)
    for fate in verdicts(case.pruned.record.plan):
        if not fate.whole:
            text = middle_cut(messages[fate.index].text, _MESSAGE)
            overlap = sum(1 / holders[word] for word in found[fate.index])
            yield LeftOut(fate.index, fate.role, fate.got, text, round(overlap, 3))


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _likeliest(case: BadCase) -> list[LeftOut]:
    """The messages that have most of what the pruned answer lacks."""
    best = max((message.overlap for message in case.left_out), default=0)
    sharing = [message for message in case.left_out if message.overlap > best / 2]
    return sorted(sharing, key=lambda message: -message.overlap)[:_LIKELIEST]


def _agreements(found: Findings) -> list[tuple[str, Estimate]]:
    if not (found.whole_agreement and found.pruned_agreement):
        return []
    return [("Whole, asked again", found.whole_agreement), (f"Pruned by {found.policy}", found.pruned_agreement)]


def _interval(estimate: Estimate) -> str:
    return f"{percent(estimate.low)} to {percent(estimate.high)}"


def _points(estimate: Estimate) -> tuple[str, str]:
    value, low, high = (f"{round(each * 100):+}" for each in (estimate.value, estimate.low, estimate.high))
    return f"{value} points", f"{low} to {high}"


def _facts(found: Findings) -> Iterator[tuple[str, str]]:
    population = found.population
    saving = found.saving
    yield "Model", f"{found.model}, judged by {found.judge}"
    yield "Samples", f"{found.samples:,}, from the {population.pruned:,} pruned turns among {population.requests:,}"
    if population.too_long:
        yield "Too long", f"{counted(population.too_long, 'turn')} cannot be sent both whole and pruned"
    for kind, count in found.dropped.items():
        yield "Not counted", f"{count:,}, because {_DROPPED[kind]}"
    if found.first_failure:
        yield "First failure", found.first_failure
    if found.samples:
        yield "Asks", f"the model asked for something left out in {counted(found.samples_that_asked, 'sample')}"
        yield "Tokens saved", f"{percent(saving.tokens_in - saving.tokens_out, saving.tokens_in)} in the samples"
    if saving.saved is not None:
        yield "Money saved", f"{money_saved(saving.saved, saving.bill_without)} on all the conversations, by replay"
    yield "This run", f"{counted(found.calls, 'call')}, cost {dollars(found.spent, estimated=bool(found.spent))}"


def as_text(found: Findings) -> str:
    parts = [printable(found.summary)]
    if found.difference:
        rows = [(name, percent(each.value), _interval(each)) for name, each in _agreements(found)]
        heading = ("", "as good as the first whole answer", "95% interval")
        parts.append(table([heading, *rows, ("Difference", *_points(found.difference))], "<>>"))
    parts.append(table(list(_facts(found)), "<<"))
    for number, case in enumerate(found.worst_cases[:_WORST_IN_TEXT], 1):
        rows_of_case = [(name, middle_cut(" ".join(text.split()), _LINE)) for name, text in _case_rows(case)]
        parts.append(f"Worst case {number}: turn {case.turn} of {printable(case.place)}\n{table(rows_of_case, '<<')}")
    return "\n\n".join(parts)


def _case_rows(case: BadCase) -> Iterator[tuple[str, str]]:
    yield "User", case.question
    yield "Whole", case.whole
    yield "Pruned", case.pruned
    yield "Judgement", case.reason
    if case.left_out:
        yield "Left out", f"messages {pack_ranges([message.index for message in case.left_out])}"
    for message in _likeliest(case):
        yield f"#{message.index} {message.role}", message.text


def as_html(found: Findings) -> str:
    """It has no script and loads nothing. Every text is escaped where it is put in."""
    facts = "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in _facts(found))
    bars = "".join(_bar(name, estimate) for name, estimate in _agreements(found))
    if found.difference:
        value, interval = _points(found.difference)
        bars = f"""<section><h2>How often an answer is as good as the first whole one</h2>{bars}
<p class="quiet">The difference is {value} ({interval}). Bands and brackets are 95% intervals.</p></section>"""
    cases = "".join(map(_case_html, found.worst_cases))
    page = Template((Path(__file__).parent / "page.html").read_text(encoding="utf-8"))
    return page.substitute(
        verdict=found.verdict.replace(" ", "-"),
        summary=escape(found.summary),
        agreement=bars,
        facts=facts,
        cases=f"<h2>The worst cases</h2>{cases}" if cases else "",
    )


def _bar(name: str, estimate: Estimate) -> str:
    return f"""<div class="row"><span>{escape(name)}</span><div class="track">
<i class="band" style="left:{estimate.low:.1%};right:{1 - estimate.high:.1%}"></i>
<i class="point" style="left:{estimate.value:.1%}"></i></div>
<span><b>{percent(estimate.value)}</b> ({_interval(estimate)})</span></div>"""


def _case_html(case: BadCase) -> str:
    again = "Whole again" if case.whole_again_as_good else "Whole again, not judged as good"
    pruned = f"Pruned, after {counted(case.asks, 'ask')}" if case.asks else "Pruned"
    answers = [("Whole", case.whole), (again, case.whole_again), (pruned, case.pruned)]
    columns = "".join(f"<div><h4>{title}</h4><pre>{escape(text)}</pre></div>" for title, text in answers)
    likeliest = "".join(map(_message_html, _likeliest(case)))
    if likeliest:
        likeliest = f"<h4>Left out, and has words that only the whole answer has</h4>{likeliest}"
    everything = "".join(map(_message_html, case.left_out))
    return f"""<section><h3>Turn {case.turn} of {escape(case.place)}</h3>
<h4>The user's newest message</h4><pre>{escape(case.question)}</pre>
<div class="answers">{columns}</div><p class="reason">Judgement: {escape(case.reason)}</p>{likeliest}
<details><summary>All that was left out or shortened: {counted(len(case.left_out), "message")}</summary>
{everything}</details></section>"""


def _message_html(message: LeftOut) -> str:
    label = f"#{message.index} {message.role}. The model got {message.got}."
    return f'<p class="quiet">{escape(label)}</p><pre>{escape(message.text)}</pre>'
