"""Where a saved request would go, and under which policy, for the commands that plan without a server."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gateway.config.files import parse_tokens
from gateway.config.policy import Policy, load_policy
from gateway.config.routes import Target, resolve
from gateway.config.settings import Config, home
from gateway.models.known import known_model
from gateway.models.model import Model
from gateway.pruner import Options, Pruner


@dataclass(frozen=True)
class Destination:
    """A model, with its route and the budget that applies to it."""

    target: Target
    budget: int | None

    @classmethod
    def of(cls, config: Config, model: str, budget: str | None) -> "Destination":
        """Planning needs no route: a model's limits and prices may be known without one."""
        target = resolve(config.routes, model) or Target(name=model, model=model)
        limits = [limit for limit in (target.budget, parse_tokens(budget, "--budget")) if limit]
        return cls(target, min(limits, default=None))

    @cached_property
    def model(self) -> Model:
        return known_model(self.target)

    def options(self, policy: Policy, time: float, answers_asks: bool = True) -> Options:
        scope = self.target.name.encode(errors="replace")
        return Options(policy, self.model, self.budget, scope, time, answers_asks)


def named_policy(config: Config, reference: str) -> Policy:
    """One that the configuration knows, or a file."""
    return config.policies.get(reference.strip().lower()) or load_policy(reference, Path())


def calls_upstream(policy: Policy) -> bool:
    return "remote" in (policy.encoder.kind, policy.summariser.kind)


@contextmanager
def forgetful_pruner(config: Config, policies: Collection[Policy]) -> Iterator[Pruner]:
    """It keeps plans and embeddings in memory only, so a run leaves no trace of the conversations."""
    with ExitStack() as stack:
        remote = None
        if any(map(calls_upstream, policies)):
            # The HTTP client takes longer to import than most files take to prune.
            from gateway.proxy.transports.dispatch import remote_models

            remote = stack.enter_context(remote_models(config))
        pruner = Pruner(None, home() / "cache", remote)
        for policy in policies:
            pruner.load(policy)
        yield pruner
