"""What a policy may ask about the text of one conversation. Nothing is computed until it is asked for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gateway.conversation import Conversation, Digest, Excerpt, Message
from gateway.text import tokens
from gateway.text.analysis import Analyser, Analysis
from gateway.text.entities import entity_list
from gateway.text.interfaces import Components
from gateway.text.passages import best_passages, spell
from gateway.text.relevance import Scores, relevance, vectors


class Features:
    def __init__(self, conversation: Conversation, analyser: Analyser, components: Components, lexical: bool) -> None:
        self._conversation, self._analyser, self._components = conversation, analyser, components
        self._lexical = lexical

    @cached_property
    def analyses(self) -> list[Analysis]:
        return self._analyser.analyse(self._conversation.messages)

    @cached_property
    def question(self) -> str:
        return self._conversation.messages[self._conversation.question].text

    @cached_property
    def _asked(self) -> Analysis:
        return self._analyser.describe([self.question])[0]

    def turn_scores(self, turns: Sequence[range]) -> Scores:
        """The relevance of each turn to the question."""
        messages = self._conversation.messages
        if self._lexical:
            return np.maximum.reduceat(self.scores[: turns[-1].stop], [turn.start for turn in turns])
        return self._cosines(["\n".join(messages[i].text for i in turn) for turn in turns])

    @cached_property
    def scores(self) -> Scores:
        """The relevance of each message to the question."""
        dense = self._cosines([m.text for m in self._conversation.messages]) if self._components.encoder else None
        return relevance(self._analyser.lexicon, self.analyses, self._asked, dense)

    def _cosines(self, texts: Sequence[str]) -> Scores:
        if encoder := self._components.encoder:
            return encoder.passages(texts) @ encoder.query(self.question)
        return np.matmul(vectors(self._analyser.describe(texts)), vectors([self._asked])[0], dtype=np.float32)

    def excerpt(self, index: int, limit: int) -> Excerpt:
        """The message within `limit` tokens, or as near as it can get. Attachments go; calls stay whole."""
        message = self._conversation.messages[index]
        rest = tokens.size(Message.of(message.role, "", calls=message.calls, name=message.name, unseen=message.unseen))
        spans = best_passages(self._analyser, message.content, self._asked, limit - rest)
        return Excerpt(index, spans, rest + tokens.count(spell(message.content, spans)))

    def digest(self, listed: range, summarised: range, entity_tokens: int, summary_tokens: int) -> Digest:
        """ACM's entity tier and summary tier. `Digest.tokens` leaves out their framing."""
        sources = [message for message in map(self._conversation.messages.__getitem__, listed) if message.letter != "s"]
        entities = entity_list(self._components.recogniser.entities(sources), entity_tokens) if sources else ""
        spoken = self._spoken(summarised)
        summary = self._components.summariser.summarise(spoken, summary_tokens) if spoken else ""
        size = tokens.count(entities) + tokens.count(summary)
        return Digest(entities, summary, (listed.start, listed.stop), (summarised.start, summarised.stop), size)

    def prepare_summary(self, summarised: range, summary_tokens: int) -> None:
        self._components.summariser.prepare(self._spoken(summarised), summary_tokens)

    def _spoken(self, span: range) -> list[Message]:
        """A summary is sent as user text, so a tool's output has no place in it."""
        return [m for m in self._conversation.messages[span.start : span.stop] if m.letter in "uac"]
