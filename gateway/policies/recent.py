"""The baselines: the newest turns that fit, and no pruning."""

from gateway.conversation import Plan
from gateway.policies.base import Job
from gateway.policies.selection import Selection


def recent(job: Job) -> Plan:
    if job.conversation.total <= job.limit:
        return Plan.whole(job.conversation, "fits")
    selection = Selection(job)
    selection.add_newest("recent", selection.room)
    return selection.plan("over the limit")


def off(job: Job) -> Plan:
    return Plan.whole(job.conversation, "off")
