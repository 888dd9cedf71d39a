"""The prompt cache of GPT-5.6 and later models, in which only a prefix that ends at a breakpoint is kept or found."""

import hashlib
import json
import re

from harness.standins.anthropic import require

MARK = "prompt_cache_breakpoint"
MOST_WRITTEN = 4
MOST_MATCHED = 80

_MODELS = re.compile(r"gpt-(5\.[6-9]|[6-9])")


def has_breakpoints(model):
    return bool(_MODELS.search(model))


def check_mark(part):
    mark = part.get(MARK)
    if mark is not None:
        require(mark.get("mode") == "explicit", f"Missing required parameter: '{MARK}.mode'.")
        require(set(mark) <= {"mode", "ttl"}, f"Unknown parameter in '{MARK}'.")
        require(mark.get("ttl", "30m") in ("30m", "12h"), f"Invalid value for '{MARK}.ttl'.")


def parts_of(message):
    """A chat message or a Responses item, as the parts that the model reads. A string is the same as one text part."""
    holder = "output" if "output" in message else "content"
    content = message.get(holder) or []
    if not isinstance(content, list):
        content = [{"text": content}]
    rest = {name: value for name, value in message.items() if name not in (holder, "type")}
    return [rest, *({name: value for name, value in part.items() if name != "type"} for part in content)]


def _is_input(message):
    return "output" in message or message.get("role") in ("user", "tool", "system", "developer")


class BreakpointCache:
    def __init__(self, minimum=1024):
        self.minimum = minimum
        self.written = set()

    def usage(self, body, messages, tokens):
        """The usage's details. The prompt's `tokens` are spread over its parts by their length."""
        if not has_breakpoints(body["model"]):
            return {"cached_tokens": 0}
        opening = json.dumps([body["model"], body.get("tools"), body.get("instructions")])
        prefix = hashlib.sha256(opening.encode())
        length = len(opening)
        marked = []
        input_ends = []
        for message in messages:
            for part in parts_of(message):
                spelled = json.dumps({name: value for name, value in part.items() if name != MARK}, sort_keys=True)
                prefix.update(spelled.encode())
                length += len(spelled)
                if MARK in part:
                    marked.append((length, prefix.digest()))
            if _is_input(message):
                input_ends.append((length, prefix.digest()))

        if (body.get("prompt_cache_options") or {}).get("mode") == "explicit":
            to_write = marked[-MOST_WRITTEN:]
            to_match = marked
        else:
            to_write = marked[1 - MOST_WRITTEN :] + input_ends[-1:]
            to_match = sorted({*marked, *input_ends})
        to_write = [(end, key) for end, key in to_write if tokens * end // length >= self.minimum]
        read = max((end for end, key in to_match[-MOST_MATCHED:] if key in self.written), default=0)
        stored = max([read, *(end for end, _ in to_write)])
        self.written.update(key for _, key in to_write)
        return {"cached_tokens": tokens * read // length, "cache_write_tokens": tokens * (stored - read) // length}
