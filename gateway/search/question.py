"""What to search the history for: the user's own words, apart from what a client wraps around them."""

import re

from gateway.conversation import Conversation
from gateway.search.cues import Cue, cues, has_question_mark

# Sizes are in characters. A longer message holds material besides the user's own words, such as retrieved passages.
_TYPED = 900
_PARAGRAPH = 600
# Code up to this length is part of the question: a name, a line, an error.
_OWN_CODE = 300
# The user's own words are looked for in so many lines at either end of such a message.
_EDGE = 6
_MOST_BLOCKS = 200
# A message of at most this many words leans on those before it, of which so many are searched for too.
_FOLLOW_UP_WORDS = 6
_EARLIER_QUESTIONS = 2

_BLOCK_OPENING = re.compile(r"<([A-Za-z][\w:-]{0,40})(?:\s[^<>]{0,300})?>|```")
_OWN_TAG = re.compile(r"query|question|task|request|(?:user|human)(?:_?(?:message|input|prompt))?$", re.IGNORECASE)
_SENTENCE = re.compile(r"[^.!?。！？\n]+[.!?。！？]*")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")


def queries(conversation: Conversation) -> list[str]:
    """The newest user message's own words, and if it is a follow-up, those of the messages that it follows."""
    found: list[str] = []
    index = conversation.question
    while index >= 0 and len(found) <= _EARLIER_QUESTIONS:
        words = own_words(conversation.messages[index].content)
        found.append(words)
        # A client may add a user message of its own after the user's.
        is_added = conversation.shape[index - 1 : index + 1] == "uu"
        if len(_WORD.findall(words)) > _FOLLOW_UP_WORDS and not is_added:
            break
        index = conversation.shape.rfind("u", 0, index)
    return found or [conversation.messages[-1].content[:_TYPED]]


def own_words(text: str) -> str:
    outside, tagged = _without_blocks(text)
    words = tagged or outside.strip() or text
    has_material = len(text) - len(words) > _TYPED and not tagged
    if len(words) <= _TYPED and not has_material:
        return words
    # People put their question before their material or after it, and so do templates.
    lines = [line for line in words.splitlines() if any(map(str.isalnum, line))]
    edges = dict.fromkeys([*lines[:_EDGE], *lines[-_EDGE:]])
    brief = [line for line in edges if len(line) <= _PARAGRAPH]
    asking = [line for line in brief if has_question_mark(line)]
    outermost = [line for line in brief if line in (lines[0], lines[-1])]
    chosen = asking or (brief if len(words) <= _TYPED else outermost or brief)
    return "\n".join(chosen) or f"{words[:_PARAGRAPH]} {words[-_PARAGRAPH:]}"


def _without_blocks(text: str) -> tuple[str, str]:
    """The text outside tags and code fences, and that inside a tag that names it as the question."""
    outside = []
    tagged = ""
    position = 0
    for _ in range(_MOST_BLOCKS):
        opening = _BLOCK_OPENING.search(text, position)
        if not opening:
            break
        tag = opening[1]
        closing = f"</{tag}>" if tag else "```"
        end = text.find(closing, opening.end())
        if end < 0:
            outside.append(text[position : opening.end()])
            position = opening.end()
            continue
        inside = text[opening.end() : end]
        if tag and _OWN_TAG.search(tag):
            tagged = inside.strip()
        is_own_code = not tag and len(inside) <= _OWN_CODE
        outside += [text[position : opening.start()], inside if is_own_code else "\n"]
        position = end + len(closing)
    return "".join([*outside, text[position:]]), tagged


def asking_share(words: str) -> float:
    """How much of the text is in questions. A lone sentence counts as one, since it may be a command."""
    sentences = _SENTENCE.findall(words)
    if len(sentences) <= 1:
        return 1.0
    return sum(len(sentence) for sentence in sentences if has_question_mark(sentence)) / sum(map(len, sentences))


def asks_for_everything(text: str) -> bool:
    """Whether one of its first sentences asks for a summary of the conversation, as an agent's compaction does."""
    both = Cue.SUMMARY | Cue.CONVERSATION
    outside, tagged = _without_blocks(text)
    opening = (tagged or outside).lstrip()[: 2 * _TYPED]
    if cues(opening) & both != both:
        return False
    return any(cues(sentence) & both == both for sentence in _SENTENCE.findall(opening))
