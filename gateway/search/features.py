"""What a policy may ask about the text of one conversation. Nothing is computed until it is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Conversation, Digest, Excerpt, Message, digest
from gateway.search import tokens
from gateway.search.analysis import Analyser
from gateway.search.cues import Cue, question_cues
from gateway.search.entities import entity_list
from gateway.search.index import CONTENT_WEIGHT, TERM_SHIFT, Analysis, Index, headers, vectors
from gateway.search.interfaces import Components
from gateway.search.passages import best_passages, spell
from gateway.search.question import instructions_in, last_question, only_thanks, own_words
from gateway.search.ranker import Relevance, Scores, by_encoder, relevance

_TEMPLATE_WITNESSES = 2
# How far back a chain of follow-ups is traced.
_EARLIER_QUESTIONS = 8
# The most terms in a question that leans on the one before: by its brevity alone, or with a word such as "that".
_TERSE, _FOLLOWING = 5, 18
# "Yes" and "do it" have at most this many terms, and mean whatever was offered.
_ASSENT = 3
_MOST_INSTRUCTIONS = 8


@dataclass(frozen=True)
class Question:
    words: str
    """The user's own."""
    analysis: Analysis
    cues: int
    terms: int
    content: int
    """How many of its terms carry content."""

    @property
    def leans_back(self) -> bool:
        """It does not say by itself what it is about."""
        return self.content <= 1 or self.terms <= (_FOLLOWING if self.cues & Cue.FOLLOWING else _TERSE)


class Features:
    def __init__(
        self,
        conversation: Conversation,
        analyser: Analyser,
        components: Components,
        lexical: bool,
        analyses: list[Analysis] | None = None,
    ) -> None:
        self._conversation, self._analyser, self._components = conversation, analyser, components
        self._lexical, self._analyses = lexical, analyses

    @cached_property
    def analyses(self) -> list[Analysis]:
        return self._analyses or self._analyser.analyse(self._conversation.messages)

    @cached_property
    def _headers(self) -> NDArray[np.void]:
        return headers(self.analyses)

    @cached_property
    def cues(self) -> NDArray[np.uint32]:
        return self._headers["cues"].copy()

    @cached_property
    def sizes(self) -> NDArray[np.uint32]:
        return self._headers["size"].copy()

    @cached_property
    def index(self) -> Index:
        """Of the history. What is sent in any case would only set the standard that the rest is held to."""
        conversation, texts = self._conversation, list(self.analyses)
        for place in (*range(conversation.head), conversation.question):
            texts[place] = self._analyser.blank
        return self._analyser.index(texts)

    @cached_property
    def questions(self) -> list[Question]:
        """The newest, and if it is a follow-up, the one before it and the one that began their chain."""
        index = self._conversation.question
        chain: list[Question] = []
        while index >= 0 and len(chain) <= _EARLIER_QUESTIONS and (not chain or chain[-1].leans_back):
            chain.append(self._question(index))
            index = self._conversation.shape.rfind("u", 0, index)
        newest, *earlier = chain or [self._question(len(self._conversation) - 1)]
        earlier = [question for question in earlier if not only_thanks(question.words, question.cues)]
        telling = [question for question in earlier[:-1] if question.content > 1]
        return [newest, *self._offer(newest), *(telling or earlier[:-1])[:2], *earlier[-1:]]

    def _offer(self, newest: Question) -> list[Question]:
        reply = self._conversation.shape.rfind("a")
        words = last_question(self._conversation.messages[reply].content) if reply >= 0 else ""
        return [self._described(words)] if words and newest.terms <= _ASSENT else []

    def _question(self, index: int) -> Question:
        messages, place = self._conversation.messages, index
        earlier: list[str] = []
        while len(earlier) < _TEMPLATE_WITNESSES and (place := self._conversation.shape.rfind("u", 0, place)) >= 0:
            earlier.append(messages[place].content)
        witnesses = earlier if len(earlier) == _TEMPLATE_WITNESSES else ()
        return self._described(own_words(messages[index].content, witnesses))

    def _described(self, words: str) -> Question:
        analysis = self._analyser.describe([words])[0]
        weights = self._analyser.lexicon.weights[np.frombuffer(analysis.postings, np.uint32)[1:] >> TERM_SHIFT]
        content = int(np.count_nonzero(weights >= CONTENT_WEIGHT))
        return Question(words, analysis, question_cues(words), len(weights), content)

    @cached_property
    def relevance(self) -> Relevance:
        """Of each message, to the question or to one that it leans on."""
        return reduce(Relevance.joined, self.relevances)

    @cached_property
    def relevances(self) -> list[Relevance]:
        """To each of `questions`."""
        return list(map(self._relevance, self.questions))

    def _relevance(self, question: Question) -> Relevance:
        if self._lexical and not self._components.encoder:
            return relevance(self.index, self.index.match(question.analysis))
        cosines = self._cosines([message.text for message in self._conversation.messages], question)
        cosines[self._conversation.question] = np.median(cosines)
        return by_encoder(
            cosines, relevance(self.index, self.index.match(question.analysis)) if self._lexical else None
        )

    def turn_scores(self, turns: Sequence[range]) -> Scores:
        """The relevance of each turn to the question."""
        if self._lexical:
            return np.logaddexp.reduceat(self.relevance.odds[: turns[-1].stop], [turn.start for turn in turns])
        messages = self._conversation.messages
        return self._cosines(["\n".join(messages[i].text for i in turn) for turn in turns], self.questions[0])

    def _cosines(self, texts: Sequence[str], question: Question) -> Scores:
        if encoder := self._components.encoder:
            return encoder.passages(texts) @ encoder.query(question.words)
        cosines: Scores = vectors(self._analyser.describe(texts)) @ vectors([question.analysis])[0]
        return cosines

    def excerpt(self, index: int, limit: int) -> Excerpt:
        """The message within `limit` tokens, or as near as it can get. Attachments go; calls stay whole."""
        message = self._conversation.messages[index]
        rest = tokens.size(Message.of(message.role, "", calls=message.calls, name=message.name, unseen=message.unseen))
        spans = best_passages(self._analyser, message.content, [q.analysis for q in self.questions], limit - rest)
        return Excerpt(index, spans, rest + tokens.count(spell(message.content, spans)))

    def instructions(self, index: int) -> Excerpt:
        """A long message cut to its lasting instructions. It has no spans if there are none."""
        message = self._conversation.messages[index]
        if not (cut := self._analyser.instructions.get(message.key)):
            spans = tuple(instructions_in(message.content)[-_MOST_INSTRUCTIONS:])
            self._analyser.instructions.put(message.key, cut := (spans, tokens.count(spell(message.content, spans))))
        return Excerpt(index, cut[0], tokens.PER_MESSAGE + cut[1])

    def digest(
        self,
        listed: range,
        summarised: range,
        entity_tokens: int,
        summary_tokens: int,
        letters: str = "uact",
        kept: Sequence[int] = (),
    ) -> Digest:
        """ACM's entity tier and summary tier, from messages with these letters. Its tokens leave out the framing.

        Entities that the `kept` messages mention are not listed.
        """
        keys, components = self._conversation.keys, self._components
        content = [digest(*map(keys.__getitem__, indexes)) for indexes in (listed, summarised, kept)]
        key = (*content, entity_tokens, summary_tokens, letters, components.recogniser, components.summariser)
        if not (tiers := self._analyser.digests.get(key)):
            sources, spoken = self._among(listed, letters), self._among(summarised, letters.replace("t", ""))
            found = components.recogniser.entities(sources) if sources else ()
            known = "\n".join([self._conversation.messages[index].text for index in kept])
            entities = entity_list(sources, found, entity_tokens, known)
            summary = components.summariser.summarise(spoken, summary_tokens) if spoken and summary_tokens else ""
            tiers = entities, summary, tokens.count(entities) + tokens.count(summary)
            self._analyser.digests.put(key, tiers)
        return Digest(tiers[0], tiers[1], (listed.start, listed.stop), (summarised.start, summarised.stop), tiers[2])

    def prepare_summary(self, summarised: range, summary_tokens: int) -> None:
        self._components.summariser.prepare(self._among(summarised, "uac"), summary_tokens)

    def _among(self, span: range, letters: str) -> list[Message]:
        """A summary is sent as user text, so a tool's output has no place in it."""
        return [message for message in self._conversation.messages[span.start : span.stop] if message.letter in letters]
