"""`winnow wrap`: a client's whole session through gateways of its own, one for each upstream that it may call."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic import ValidationError

from gateway.cli import clients, foreground
from gateway.cli.background import HOST, Gateway, starting_gateway
from gateway.cli.report import report
from gateway.config.files import SHIPPED
from gateway.config.policy import built_in
from gateway.config.routes import DEMO, Route
from gateway.config.settings import Config, load_config
from gateway.errors import ConfigError

NOT_FOUND = 127
_DESTINATION = {"base_url", "provider", "upstream_model", "api_key_env"}


def wrap(command: list[str], config_path: Path | None, shadow: bool) -> NoReturn:
    program = shutil.which(command[0])
    if program is None:
        _say(f"there is no program called {command[0]!r} on the PATH.")
        sys.exit(NOT_FOUND)
    # Never ./config.yaml: in an agent's project that is the project's own file, and may be a stranger's.
    own_path = config_path or os.environ.get("WINNOW_CONFIG")
    config = load_config(Path(own_path or SHIPPED / "config.yaml"))

    with tempfile.TemporaryDirectory(prefix="winnow-wrap-") as name:
        folder = Path(name)
        gateways: dict[str, Gateway] = {}
        with ExitStack() as running:

            def gateway_to(upstream: str) -> str:
                if upstream not in gateways:
                    keeps_routes = bool(own_path) and upstream in (clients.OPENAI, clients.ANTHROPIC)
                    path = folder / f"config-{len(gateways)}.yaml"
                    _write_config(path, config, _routes(config, upstream, keeps_routes), shadow)
                    gateways[upstream] = running.enter_context(starting_gateway(path, folder))
                return f"{gateways[upstream].url}/v1"

            launch = clients.launch(clients.Invocation(program, command[1:], folder, gateway_to))
            for gateway in gateways.values():
                gateway.wait_until_ready()
            for warning in launch.warnings:
                _say(warning)
            environment = {**os.environ, **_past_proxies(), **launch.variables}
            status = foreground.run([program, *launch.arguments], environment)
        _report(list(gateways.values()))
    foreground.exit_as(status)


def _routes(config: Config, upstream: str, keeps_routes: bool) -> dict[str, Route]:
    """Every model goes to `upstream`, with the policy, window and price that the config has for it.

    With `keeps_routes`, only the models that the config has no route for go there.
    """
    try:
        direct = Route(base_url=upstream)
    except ValidationError:
        raise ConfigError(
            "The client's base URL cannot be used. It must start with http:// or https://, with no password or query."
        ) from None
    routes = {}
    for pattern, route in config.routes.items():
        if keeps_routes or route.provider == DEMO:
            routes[pattern] = route
        else:
            routes[pattern] = _redirected(route, direct)
    routes.setdefault("*", _redirected(config.defaults, direct))
    # A policy's own models are not the client's, and stay where the config has them.
    for policy in config.policies.values():
        for component in (policy.encoder, policy.summariser):
            if component.kind == "remote":
                target = config.target(component.model)
                routes[component.model] = target.model_copy(update={"upstream_model": target.model})
    return routes


def _redirected(route: Route, destination: Route) -> Route:
    return route.model_copy(update={key: getattr(destination, key) for key in _DESTINATION})


def _write_config(path: Path, config: Config, routes: dict[str, Route], shadow: bool) -> None:
    policy_files = {}
    for name in config.policies.keys() - built_in().keys():
        policy_files[name] = f"policies/{name}.yaml"
        fields = config.policies[name].model_dump(mode="json", exclude_unset=True, exclude={"name", "extends"})
        _write_yaml(path.parent / policy_files[name], fields)
    models = {}
    for pattern, route in routes.items():
        fields = route.model_dump(mode="json", include=set(Route.model_fields), exclude_defaults=True)
        fields["policy"] = policy_files.get(route.policy, route.policy)
        fields["shadow"] = shadow or route.shadow
        models[pattern] = fields
    # The records on standard output are this session's alone, whatever else writes to the audit log meanwhile.
    output = "stdout" if config.audit.output == "stdout" else "both"
    audit = {**config.audit.model_dump(mode="json"), "output": output, "console": False}
    store = config.store.model_dump(mode="json")
    _write_yaml(path, {"models": models, "policies": list(policy_files.values()), "store": store, "audit": audit})


def _write_yaml(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(value, sort_keys=False))


def _past_proxies() -> dict[str, str]:
    """An HTTP proxy on another machine cannot reach a gateway on this one."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{HOST}" if exempt else HOST)


def _report(gateways: list[Gateway]) -> None:
    for gateway in gateways:
        lines = gateway.log.read_text(errors="replace").splitlines()
        for warning in dict.fromkeys(line for line in lines if line.startswith("winnow: ")):
            print(warning, file=sys.stderr)
    logs = [gateway.output for gateway in gateways if gateway.output.stat().st_size]
    if not logs:
        _say("no request came through Winnow.")
        return
    print("\nWinnow, this session:", file=sys.stderr)
    with redirect_stdout(sys.stderr):
        report(logs)


def _say(message: str) -> None:
    print(f"winnow: {message}", file=sys.stderr)
