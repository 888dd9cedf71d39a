"""Why a provider, or the client, would object to a forwarded request. It knows nothing of how that was made."""

import re
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from gateway.policies.notes import without_notes
from gateway.search.passages import GAP, NOTICE
from gateway.search.tokens import encoding
from harness.formats import read_back
from harness.standins import anthropic, responses
from tests.wire.generated import INJECTION

_NATIVE = {"messages": anthropic.check, "responses": responses.check}
_STUB = re.compile(r"\[#\d+ left out: [\d,]+ tokens")
_HISTORY = {"messages", "input", "system", "thinking"}


@lru_cache(50_000)
def _count(text):
    pieces = [text[start : start + 8192] for start in range(0, len(text), 8192)]
    return sum(len(encoding().encode_ordinary(piece)) for piece in pieces)


def tokens(said, per_attachment=20):
    """OpenAI's rule of thumb, with by default the least that an attachment can take."""
    texts = [text for each in said for text in (*each.texts, each.reasoning, each.name)]
    texts += [text for each in said for _, *call in each.calls for text in call]
    return 3 + sum(map(_count, texts)) + sum(3 + per_attachment * len(each.media) for each in said)


def newest(said):
    """The places of what every policy keeps: the newest user message, and the newest reply with its results."""
    roles = [each.role for each in said]
    found = {role: place for place, role in enumerate(roles)}
    reply = found.get("assistant", len(said))
    results = [place for place in range(reply, len(said)) if roles[place] == "tool"]
    return {found["user"], *([reply] if reply < len(said) else []), *results}


def faults(api, sent_body, got_body, places, budget):
    """`places` is the claim of where in `sent_body` each forwarded message came from, which is checked too."""
    sent, got = read_back(api, sent_body), read_back(api, got_body)
    in_order = len(places) == len(got) and list(places) == sorted(set(places))
    if not (in_order and all(_stands_for(sent[place], each) for place, each in zip(places, got, strict=True))):
        return ["a message was changed, invented or moved"]
    rules = {
        "another field changed": _settings(sent_body) != _settings(got_body),
        "it is over the budget": budget and tokens(got) > budget,
        "a system message is missing": any(each.role == "system" and at not in places for at, each in enumerate(sent)),
        "a newest message is missing": not newest(sent) <= set(places),
        "the last message is no longer last": places[-1] != len(sent) - 1,
        "it no longer opens with a user message": _opener(sent) == "user" and _opener(got) != "user",
        "a call and its results were parted": not _paired(got),
        "a call follows neither a user nor a tool": _opener(sent) == "user" and not _calls_are_prompted(got),
        "roles no longer alternate": _new_repeats(sent, places),
        "a user message now follows a tool result": _user_follows_tool(got) and not _user_follows_tool(sent),
        "a system message has left its place before a reply": _placed(sent, range(len(sent))) - _placed(got, places),
        "an empty text was added": any(not text.strip() for each in got for text in each.texts),
        "a tool's words gained authority": any(INJECTION in each.text for each in got if each.role != "tool"),
    }
    found = [fault for fault, broken in rules.items() if broken]
    for place, each in zip(places, got, strict=True):
        if place in newest(sent) and not _whole(sent[place], each):
            if each.role == "user":
                found.append("the newest user message was cut")
            elif tokens(must_keep(sent), 300) < 0.8 * budget:
                found.append("a newest message was cut though it fits")
    return found + _native(api, sent_body, got_body)


def must_keep(said):
    """With the most that could be needed to keep the roles in order around them."""
    places = {*newest(said), *(place for place, each in enumerate(said) if each.role == "system")}
    others = [each for place, each in enumerate(said) if place not in places and each.role != "tool"]
    needed = 4 if _placed(said, range(len(said))) else 2
    return [*(said[place] for place in places), *sorted(others, key=lambda each: tokens([each], 300))[-needed:]]


def uncuttable(api, body):
    """The most that could be left with every reply and tool result cut to nothing."""
    kept = [
        each if each.role in ("system", "user") else replace(each, texts=[], media=[])
        for each in must_keep(read_back(api, body))
    ]
    return tokens(kept, 300) + 30 * len(kept) + 70 * ("tools" in body)


def _native(api, sent, got):
    def refusal(body):
        try:
            _NATIVE.get(api, bool)(body)
        except anthropic.Refusal as reason:
            return [str(reason)]
        return []

    return [] if refusal(sent) else refusal(got)


def _settings(body):
    return {name: value for name, value in body.items() if name not in _HISTORY}


def _fixed(said):
    return said.role, said.calls, said.reasoning, said.answers, said.name


def _whole(old, new):
    if old.role == "tool" and new.text.endswith("</earlier_messages>"):
        return old.media == new.media and without_notes(new.text).strip() == without_notes(old.text).strip()
    if old.role != "user":
        return (old.texts, old.media) == (new.texts, new.media)
    return (
        old.media == new.media
        and all(any(text in each for each in new.texts) for text in old.texts)
        and (old.texts == new.texts or len(new.text) > len(old.text))
    )


def _cut(old, new):
    """Marked, and with nothing in it that was not there."""
    source = old.text.encode(errors="replace").decode()
    passages = [passage.strip().replace("\ufffd", "?") for passage in new.text.replace(NOTICE, "").split(GAP)]
    return old.role != "system" and NOTICE in new.text and (old.role == "user" or all(p in source for p in passages))


def _stub(old, new):
    """A tool's result, marked, with only lines that it had."""
    heading, *lines = new.text.replace("\ufffd", "?").split("\n")
    source = old.text.encode(errors="replace").decode()
    marks = (GAP, "[image]", "[audio]", "[file]")
    return old.role == "tool" and _STUB.match(heading) and all(line in marks or line in source for line in lines)


def _stands_for(old, new):
    return _fixed(old) == _fixed(new) and (_whole(old, new) or _cut(old, new) or _stub(old, new))


def _spoken(said):
    return [each for each in said if each.role != "system"]


def _opener(said):
    return _spoken(said)[0].role


def _paired(said):
    waiting = []
    for each in _spoken(said):
        if each.role == "tool" and each.answers in waiting:
            waiting.remove(each.answers)
        elif each.role == "tool" or waiting:
            return False
        else:
            waiting = [call[0] for call in each.calls]
    return not waiting


def _calls_are_prompted(said):
    return all(before.role in ("user", "tool") for before, each in pairwise(_spoken(said)) if each.calls)


def _new_repeats(sent, places):
    """Two of a role in a row, where the client had another's message between them."""
    spoken = [place for place in places if sent[place].role != "system"]
    return any(
        sent[a].role == sent[b].role != "tool" and {each.role for each in _spoken(sent[a:b])} != {sent[a].role}
        for a, b in pairwise(spoken)
    )


def _placed(said, places):
    """The places of the system messages that stand after a user's turn and before a reply."""
    roles = "".join(each.role[0] for each in said)
    return {places[at] for run in re.finditer("(?<=[ut])s+(?=a)", roles) for at in range(*run.span())}


def _user_follows_tool(said):
    return any((a.role, b.role) == ("tool", "user") for a, b in pairwise(_spoken(said)))
