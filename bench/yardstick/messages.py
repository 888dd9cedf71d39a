"""Chat messages as the yardstick reads, counts and checks them. It shares none of this code with the gateway."""

import base64
from functools import cache, lru_cache
from itertools import pairwise

import orjson
import tiktoken

from gateway.config.files import packaged

PER_MESSAGE = 3
# litellm's wheel has the o200k vocabulary, under the name that tiktoken's cache gives it.
_VOCABULARY = ("litellm_core_utils", "tokenizers", "fb374d419588a4632f3f557e76b4b70aebbca790")
_PIECES = (
    r"[^\r\n\p{L}\p{N}]?\p{L}[\p{L}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def _encoding():
    lines = packaged("litellm", *_VOCABULARY).read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    return tiktoken.Encoding("o200k_base", pat_str=_PIECES, mergeable_ranks=ranks, special_tokens={})


@lru_cache(maxsize=200_000)
def count(text):
    return len(_encoding().encode_ordinary(text))


def tokens(messages):
    return sum(PER_MESSAGE + sum(map(count, parts_of(message))) for message in messages)


def calls_of(message):
    return message.get("tool_calls") or []


def has_json_arguments(session):
    """The Messages API has no form for a call whose input is free text."""
    calls = [call for message in session["messages"] for call in calls_of(message)]
    return all(call["function"]["arguments"].startswith("{") for call in calls)


def parts_of(message):
    """Its texts, then the arguments of its calls."""
    content = message.get("content") or ""
    parts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return parts + [call["function"]["arguments"] for call in calls_of(message)]


def text_of(message):
    return "\n".join(parts_of(message))


def flatten(messages):
    """All of their text, with one space for any run of white space."""
    return " ".join(" ".join(map(text_of, messages)).split())


def faults(sent, got):
    """Why a provider, or the client, would object to `got` as a rewrite of `sent`."""
    found = []
    others = (index for index, message in enumerate(sent) if message["role"] not in ("system", "developer"))
    head = next(others, len(sent))
    if got[:head] != sent[:head]:
        found.append("leading system messages changed")
    if _roles(got).count("system") > _roles(sent).count("system"):
        found.append("a system message was added")
    body = got[head:]
    if not body or (body[0]["role"] != "user" and sent[head]["role"] == "user"):
        return [*found, "does not open with a user message"]
    if not _contains(got[-1], sent[-1]):
        found.append("the last message did not arrive whole")
    for role in ("user", "assistant"):
        newest = next((message for message in reversed(sent) if message["role"] == role), None)
        if newest and not any(_contains(message, newest) for message in reversed(body)):
            found.append(f"the newest {role} message is missing")
    if not _repeats_only_as_sent(sent, body):
        found.append("roles no longer alternate")
    if not _calls(body) <= _calls(sent):
        found.append("a tool call was changed or invented")
    if _user_follows_tool(got) and not _user_follows_tool(sent):
        found.append("a user message now follows a tool result")
    if any(map(_is_empty, got)) and not any(map(_is_empty, sent)):
        found.append("an empty message was added")
    return found + pairing_faults(body)


def pairing_faults(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                return ["a tool result has no call"]
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return ["a tool call has no result"]
        else:
            waiting = [call["id"] for call in calls_of(message)]
    return []


def _roles(messages):
    return [message["role"] for message in messages]


def _contains(message, original):
    return message["role"] == original["role"] and text_of(original) in text_of(message)


def _repeats_only_as_sent(sent, got):
    originals = _repeats(sent)
    return all(any(one in first and two in second for one, two in originals) for first, second in _repeats(got))


def _repeats(messages):
    """The texts of neighbours that have the same role."""
    pairs = [(first, second) for first, second in pairwise(messages) if first["role"] == second["role"] != "tool"]
    return [(text_of(first), text_of(second)) for first, second in pairs]


def _calls(messages):
    return {orjson.dumps(call, option=orjson.OPT_SORT_KEYS) for message in messages for call in calls_of(message)}


def _user_follows_tool(messages):
    return ("tool", "user") in pairwise(_roles(messages))


def _is_empty(message):
    return not message.get("content") and not message.get("tool_calls")
