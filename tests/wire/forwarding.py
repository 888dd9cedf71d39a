"""The gateway's path from a body to the one it forwards, without a socket."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gateway.config.policy import load_policy
from gateway.conversation import Rewrite
from gateway.models.model import Model
from gateway.pruner import Options, Pruned
from harness.formats import APIS, encoded

PRUNING = ["auto", "dycp", "acm", "recent"]


@dataclass
class Forwarded:
    pruned: Pruned
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


@cache
def policy_named(name):
    return load_policy(name, Path())


def forward(pruner, api, body, policy, budget=None, model=None, scope=b"", usage=lambda body: None):
    """Settles too, so that the next request of the same `scope` finds this one's plan."""
    request = APIS[api].parse(encoded(body))
    pruned = pruner.plan(request, Options(policy_named(policy), model or Model(), budget, scope))
    forwarded = Forwarded(pruned, APIS[api].render(request, pruned.rewrite, request.model, False))
    pruner.settle(pruned, usage(forwarded.body))
    return forwarded


def rewritten(api, body, kept, edits=None, breakpoints=(), **fields):
    request = APIS[api].parse(encoded(body))
    return json.loads(
        APIS[api].render(request, Rewrite(kept, edits or {}, breakpoints, **fields), request.model, False)
    )


def shape(api, body):
    return "".join(message.letter for message in APIS[api].parse(encoded(body)).messages)
