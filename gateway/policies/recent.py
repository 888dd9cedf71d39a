"""The baselines: the newest turns that fit, and no pruning."""

from gateway.conversation import Plan
from gateway.policies.base import Context, Decision
from gateway.policies.selection import Selection


def recent(context: Context) -> Decision:
    if context.conversation.total <= context.limit:
        return Decision(Plan.whole(context.conversation, "fits"))
    selection = Selection(context)
    selection.add_newest("recent", selection.room)
    return Decision(selection.plan("over the limit"))


def off(context: Context) -> Decision:
    return Decision(Plan.whole(context.conversation, "off"))
