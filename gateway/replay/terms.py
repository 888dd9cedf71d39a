"""The terms on which `prune` and `replay` run, with no server: the configuration's, unless an option says otherwise."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from gateway.config.files import Tokens
from gateway.config.policy import Policy, load_policy
from gateway.config.routes import Target, resolve
from gateway.config.settings import Config, home
from gateway.errors import InvalidRequest
from gateway.models.known import known_model
from gateway.models.model import Model
from gateway.pruner import Options, Pruner
from gateway.state.memory import NoStore


@dataclass(frozen=True)
class Terms:
    target: Target
    budget: int | None

    @classmethod
    def of(cls, config: Config, model: str, budget: str | None) -> "Terms":
        """Nothing is sent, so a model needs no route: its limits and prices may still be known."""
        target = resolve(config.routes, model) or Target(name=model, model=model)
        limits = [limit for limit in (target.budget, _tokens(budget)) if limit]
        return cls(target, min(limits, default=None))

    @cached_property
    def model(self) -> Model:
        return known_model(self.target)

    def options(self, policy: Policy, time: float) -> Options:
        return Options(policy, self.model, self.budget, self.target.name.encode(errors="replace"), time)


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
        pruner = Pruner(NoStore(), home() / "cache", remote)
        for policy in policies:
            pruner.load(policy)
        yield pruner


def _tokens(budget: str | None) -> int | None:
    try:
        return None if budget is None else TypeAdapter(Tokens).validate_python(budget)
    except ValueError:
        raise InvalidRequest(f"--budget {budget!r}: expected a number of tokens, such as 8000 or 8k") from None
