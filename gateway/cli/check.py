"""`winnow check`: a configuration in words."""

import os
import textwrap
from collections.abc import Iterator, Sequence

from gateway.config.policy import Policy
from gateway.config.routes import DEMO, Target
from gateway.config.settings import Config, home
from gateway.errors import ConfigError
from gateway.models.known import known_model
from gateway.models.model import Model
from gateway.proxy.transports.dispatch import remote_models
from gateway.pruner import Pruner
from gateway.state.memory import NoStore

_SCREEN = 100


def describe_config(config: Config, names: Sequence[str]) -> Iterator[str]:
    """Paragraphs. Names that resolve alike share one."""
    _start_up(config)
    targets = [config.target(name) for name in names] or [_own_target(config, name) for name in config.routes]
    groups: dict[str, list[str]] = {}
    for target in targets:
        title = f"{target.name} (but not {target.exclude})" if target.exclude and not names else target.name
        groups.setdefault(_describe(target, config.policies[target.policy]), []).append(title)
    for description, titles in groups.items():
        yield f"{textwrap.fill(', '.join(titles), _SCREEN, break_on_hyphens=False)}\n{description}"
    variables = {target.api_key_env for target in targets if target.api_key_env}
    unset = sorted(name for name in variables if not os.environ.get(name))
    if unset:
        raise ConfigError(f"{config.path}: api_key_env: set {', '.join(unset)} in the gateway's environment")
    if any("*" in target.name for target in targets):
        yield "Under a glob, each model has its own window and price. `winnow check NAME` shows them."
    yield f"Policies: {', '.join(sorted(config.policies))}\n{config.path} is valid."


def _start_up(config: Config) -> None:
    """As the server does, so that a misspelt provider or a missing model shows here."""
    with remote_models(config) as remote:
        pruner = Pruner(NoStore(), home() / "cache", remote)
        for name in sorted(config.in_use):
            pruner.load(config.policies[name])


def _own_target(config: Config, pattern: str) -> Target:
    route = config.routes[pattern]
    return route.for_model(pattern, route.upstream_model or pattern)


def _describe(target: Target, policy: Policy) -> str:
    model = known_model(target)
    unknown = "" if "*" in target.name else "unknown"
    shadow = " (shadow: only audited)" if target.shadow else ""
    facts = {
        "goes to": _destination(target),
        "window": _window(model) or unknown,
        "price": _price(model) or unknown,
        "policy": f"{policy.name}, {_start(target, policy, model)}{shadow}",
    }
    return "\n".join(f"  {label:9}{text}" for label, text in facts.items() if text)


def _destination(target: Target) -> str:
    if target.provider == DEMO:
        return "the built-in demo upstream, with no key"
    place = " at ".join(filter(None, [target.provider, target.base_url]))
    renamed = f" as {target.model.replace('*', '<what * matches>')}" if target.model != target.name else ""
    held = f"the key in ${target.api_key_env}" if target.api_key_env else "this machine's credentials"
    return f"{place}{renamed}, with " + (held if target.holds_key else "the caller's key")


def _window(model: Model) -> str:
    limits = ((model.window, "tokens"), (model.max_input, "tokens of input"))
    return ", ".join(f"{limit:,} {unit}" for limit, unit in limits if limit)


def _price(model: Model) -> str:
    if not model.price:
        return "" if model.price is None else "free"
    cache = f"cached ones cost {model.cache.read:.3g} of that" if model.cache else "no prompt cache"
    return f"${model.price:g} per million input tokens; {cache}"


def _start(target: Target, policy: Policy, model: Model) -> str:
    """For a request that names no output limit and no budget of its own."""
    limit = min(filter(None, [model.room(None), target.budget, policy.budget]), default=None)
    if policy.algorithm == "off":
        return "never prunes"
    if policy.algorithm in ("acm", "recent") or (limit and limit <= policy.min_history):
        return f"prunes past {limit:,} tokens" if limit else "prunes only once the window or a budget is known"
    if policy.algorithm == "dycp":
        return f"prunes past {policy.min_history:,} tokens"
    always = f", always past {limit:,}" if limit else ""
    return f"prunes past {policy.min_history:,} tokens of history when a cut pays{always}"
