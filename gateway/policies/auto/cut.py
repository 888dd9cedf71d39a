"""A fresh plan of `auto`: ACM's tiers as a prefix, and what the question needs at the end."""

from dataclasses import replace

from gateway.conversation import Digest, Note, Plan
from gateway.policies.auto.draft import Draft
from gateway.policies.auto.outline import AGENT_ROUNDS
from gateway.policies.auto.recall import Needs
from gateway.policies.auto.want import Want
from gateway.policies.base import Context
from gateway.policies.notes import DIGEST_FRAME, QUOTES_FRAME
from gateway.policies.selection import Selection
from gateway.search.cues import Cue

# Tokens for the entity list and for the summary. An agent works with the paths and ids of its folded rounds.
CHAT_DIGEST = (40, 100)
AGENT_DIGEST = (360, 64)
CHAT_TURNS = 2
# With this much room to spare, a chat keeps those turns however long they are.
_AMPLE = 8000
_INSTRUCTION_TOKENS = 6000
_EXAMPLE_TOKENS = 6000
# A chat's instructions, and its remarks that may be instructions, get at most one such part of the room.
_STANDING_PART, _REMARKS_PART = 8, 40
# A chat's digest ends on a multiple of this many messages, so that one serves many turns.
_STRIDE = 16
# How many of a chat's older messages give their entities, and how many are summarised.
_LISTED, _SUMMARISED = 96, 256
# When only the limit forces a cut, this share of the room is left for the turns to come, if they will be cached.
_HEADROOM = 0.15
# A prefix is lengthened to the least that the provider caches, if that is no more than this.
_WORTH_REACHING = 2048


class Cut:
    """Costs little until `plan` is called, so that its size can be weighed first."""

    def __init__(self, context: Context, base: Selection, needs: Needs) -> None:
        self._context, self._needs, self._outline = context, needs, needs.outline
        self._draft = draft = Draft(context, base.copy(), needs.outline.observations)
        agent, task = self._outline.is_agent, self._outline.task
        self._allowance = AGENT_DIGEST if agent else CHAT_DIGEST
        if needs.everything:
            self._allowance = (base.room // 20, base.room // 8)
        self._keep_frame(draft.selection)
        self._start = self._keep_recent(draft.selection, base.tokens)

        # An agent's notes follow the text of its task, which then stays in the cache from one cut to the next.
        self._after = task < self._start
        self._host = task if agent or self._after else context.conversation.shape.find("u", self._start)
        self._recall_lasting()
        reserve = min(sum(self._allowance), draft.room // 2) + DIGEST_FRAME if agent or needs.everything else 0
        # A prefix is held only with its digest, and a result that comes back in place does not mark what is missing.
        if context.ledger.model.cache or "t" in context.conversation.shape:
            reserve = max(reserve, DIGEST_FRAME)
        before = draft.tokens
        draft.recall(needs.wants, task, self._after, draft.room - reserve)
        self.recalled = draft.tokens - before if task == len(context.conversation) - 1 else 0
        """Tokens brought back for a question that has just been asked."""

    def _recall_lasting(self) -> None:
        """Beside the digest, in the part that is cached. With no cache they share the question's frame."""
        draft, standing = self._draft, self._needs.standing
        host, room = self._host if self._context.ledger.model.cache else self._outline.task, draft.room
        if self._outline.is_agent:
            draft.recall([*standing.instructions(), *self._instructions()], host, self._after, room // 3)
            return
        draft.recall(standing.instructions(), host, self._after, QUOTES_FRAME + room // _STANDING_PART)
        draft.recall(standing.remarks(), host, self._after, QUOTES_FRAME * (not draft.notes) + room // _REMARKS_PART)

    def _keep_frame(self, selection: Selection) -> None:
        outline = self._outline
        if outline.is_agent and outline.task >= 0:
            selection.add([outline.task], "task")
            selection.add_newest("recent", 0, AGENT_ROUNDS + (self._context.conversation.shape[-1] == "u"))
            selection.add(outline.spoken[:1], "opening instructions")
            selection.add([outline.plan] if outline.plan else [], "latest plan")
        limit = selection.tokens + min(_EXAMPLE_TOKENS, selection.room // 3)
        for example in outline.examples:
            selection.add(example, "example", limit - selection.tokens)

    def _keep_recent(self, selection: Selection, required: int) -> int:
        context, needs, sizes = self._context, self._needs, self._context.conversation.tokens
        cache, room, agent = context.ledger.model.cache, selection.room - DIGEST_FRAME, self._outline.is_agent
        # At work, an agent's newest rounds are kept by their number.
        recent = 0 if agent and self._outline.task < len(sizes) - 1 else context.policy.recent_tokens
        if cache and cache.minimum <= _WORTH_REACHING and not context.ledger.cold:
            # A last message that the client will rewrite is no part of what the next request finds in the cache.
            fleeting = sizes[-1] if context.ledger.precedent and context.ledger.precedent.rewritten else 0
            recent = max(recent, cache.minimum - selection.tokens + fleeting)
        if context.conversation.total - required < context.policy.min_history and not needs.everything:
            # So short a history is cut only because of the limit, so as much of it stays as can.
            recent = int(room * (1 - _HEADROOM * bool(cache))) - sum(self._allowance)
        wanted = sum(want.cut.tokens if want.cut else sizes[want.message] for want in needs.wants)
        # Short of room, a question that stands on its own has more use for what it recalls than for the last turns.
        spare = room - min(wanted * 6 // 5, room if needs.need > 0.5 and not needs.everything else room * 3 // 5)
        if agent:
            spare -= min(sum(self._allowance), room // 4)
        return selection.add_newest("recent", min(recent, spare), CHAT_TURNS + 1 if spare > _AMPLE and not agent else 0)

    def _instructions(self) -> list[Want]:
        """An agent's user says little, and any of it may be a task or a correction."""
        conversation, wants, room = self._context.conversation, [], _INSTRUCTION_TOKENS
        spoken = {conversation.keys[index]: index for index in self._outline.spoken}.values()
        # A harness's own notices, in tags, have what room is left.
        for index in sorted(spoken, key=lambda index: (self._context.features.cues[index] & Cue.OUTPUT, -index)):
            if index not in self._draft.selection and conversation.tokens[index] <= room:
                room -= conversation.tokens[index]
                wants.append(Want(index))
        return wants

    def estimate(self) -> Plan:
        return self._with(Digest("", "", (0, 0), (0, 0), sum(self._allowance)))

    def plan(self) -> Plan:
        features, head, room = self._context.features, self._context.conversation.head, self._draft.room - DIGEST_FRAME
        share = min(1, max(room, 0) / max(sum(self._allowance), 1))
        entities, summary = (int(tokens * share) for tokens in self._allowance)
        if self._outline.is_agent:
            folded, spoken = range(head, self._start), "a" if self._outline.observations else "ac"
            listed = features.digest(folded, range(0), entities, 0, kept=self._draft.selection.kept)
            told = features.digest(range(0), folded[-4 * _STRIDE :], 0, summary, spoken)
            tokens = listed.tokens + told.tokens
            return self._with(replace(told, entities=listed.entities, listed=listed.listed, tokens=tokens))
        older = range(head, max(head, self._start - (self._start - head) % _STRIDE))
        named, summarised = (older, older) if self._needs.everything else (older[-_LISTED:], older[-_SUMMARISED:])
        return self._with(features.digest(named, summarised, entities, summary, "u"))

    def _with(self, digest: Digest) -> Plan:
        draft, tokens = self._draft, digest.tokens + DIGEST_FRAME
        fits = self._host >= 0 and draft.room >= DIGEST_FRAME
        opening = [Note(self._host, tokens, digest, after=self._after)] if fits else []
        return draft.selection.plan("", [*opening, *draft.notes])
