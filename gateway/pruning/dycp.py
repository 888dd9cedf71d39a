"""DYCP: the spans of turns that are relevant to this question, in their original order."""

import numpy as np

from gateway.conversation import Plan
from gateway.pruning.job import Job
from gateway.pruning.kadane import kadane_dial
from gateway.pruning.recent import recent
from gateway.pruning.selection import Selection


def dycp(job: Job) -> Plan:
    conversation, policy = job.conversation, job.policy
    history = conversation.turns[:-1]
    if conversation.total <= min(job.limit, policy.min_history):
        return Plan.whole(conversation, "short")
    if not history:
        return recent(job)
    selection, scores = Selection(job), job.features.turn_scores(history)
    for span in kadane_dial(scores, policy.tau, policy.theta):
        if not selection.add(range(history[span[0]].start, history[span[-1]].stop), "relevant"):
            for turn in sorted(span, key=lambda turn: -scores[turn]):
                selection.add(history[turn], "relevant")
    by_message = np.zeros(len(conversation), np.float32)
    by_message[history[0].start : history[-1].stop] = np.repeat(scores, list(map(len, history)))
    return selection.plan("relevant spans", scores=by_message)
