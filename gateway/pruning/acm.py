"""ACM's Algorithm 1: entities of the oldest turns (EEC), a summary of older ones (SMC), the newest unmodified (UNC)."""

from bisect import bisect_left

from gateway.conversation import Plan
from gateway.pruning.framing import DIGEST_FRAME, digest_note
from gateway.pruning.job import Job
from gateway.pruning.selection import Selection

# Where a policy gives no SM_limit, it is this share of MS_max.
SUMMARY_SHARE = 0.1


def acm(job: Job) -> Plan:
    conversation, policy, ms_max = job.conversation, job.policy, job.limit
    if conversation.total <= ms_max:
        return Plan.whole(conversation, "fits")
    selection = Selection(job)
    sm_limit = policy.summary_tokens or int(ms_max * SUMMARY_SHARE)
    fixed, turns = selection.tokens, conversation.starts
    covered = max(1, sm_limit // policy.summary_tokens_per_turn)

    # Line 8: the newest turns that leave room for a summary stay unmodified.
    unmodified = selection.add_newest("recent", selection.room - sm_limit - DIGEST_FRAME)
    # Lines 10 to 20: a summary that would outgrow its limit hands its oldest turns to the entity list, which takes its
    # room from the unmodified turns, down to the threshold.
    if bisect_left(turns, unmodified) > covered:
        selection = Selection(job)
        share = int(policy.threshold * (ms_max - fixed))
        unmodified = selection.add_newest("recent", min(share, selection.room - sm_limit - DIGEST_FRAME))
    summarised = range(turns[max(0, bisect_left(turns, unmodified) - covered)], unmodified)

    room = selection.room - DIGEST_FRAME
    summary_tokens = min(sm_limit, room)
    listed = range(conversation.head, summarised.start)
    digest = job.features.digest(listed, summarised, room - summary_tokens, summary_tokens) if room > 0 else None
    return selection.plan("over the limit", digest_note(conversation, selection.kept, digest))
