"""How each coding agent is pointed at a gateway, by arguments and variables alone.

Each function finds where the client would have sent its requests, from the places that the client itself reads, and
swaps that address for a gateway's.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from gateway.errors import ConfigError

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com/v1"
CHATGPT = "https://chatgpt.com/backend-api/codex"

Settings = dict[str, Any]


@dataclass(frozen=True)
class Invocation:
    program: str
    arguments: list[str]
    folder: Path
    """Private, and removed when the client has ended."""
    gateway_to: Callable[[str], str]
    """Takes an upstream's base URL, and gives the base URL of a gateway in front of it."""


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()


def launch(invocation: Invocation) -> Launch:
    agents = {"claude": _claude, "codex": _codex, "opencode": _opencode, "aider": _aider}
    return agents.get(Path(invocation.program).stem.lower(), _any_command)(invocation)


def _any_command(invocation: Invocation) -> Launch:
    variables = {**_openai_variables(invocation, os.environ), **_anthropic_variables(invocation, os.environ)}
    return Launch(invocation.arguments, variables)


def _openai_variables(invocation: Invocation, current: Mapping[str, str]) -> dict[str, str]:
    """The official SDKs read the first name. LiteLLM and LangChain also read the second."""
    url = invocation.gateway_to(current.get("OPENAI_BASE_URL") or current.get("OPENAI_API_BASE") or OPENAI)
    return {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}


def _anthropic_variables(invocation: Invocation, current: Mapping[str, str]) -> dict[str, str]:
    url = _anthropic_gateway(invocation, current.get("ANTHROPIC_API_BASE") or current.get("ANTHROPIC_BASE_URL"))
    return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_BASE": url}


def _anthropic_gateway(invocation: Invocation, root: str | None) -> str:
    """Anthropic's clients take a URL without the /v1, and add that themselves."""
    upstream = root.rstrip("/").removesuffix("/v1/messages") + "/v1" if root else ANTHROPIC
    return invocation.gateway_to(upstream).removesuffix("/v1")


# Claude Code

_BASE_URL = "ANTHROPIC_BASE_URL"
# With any of these Claude Code ignores the base URL, and signs in to another service.
_CLAUDE_SERVICES = ("BEDROCK", "MANTLE", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
_CLAUDE_MANAGED = {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}


def _claude(invocation: Invocation) -> Launch:
    given, arguments = _take_option(invocation.arguments, "--settings")
    settings = _claude_given_settings(given[-1]) if given else {}
    managed = Path(_CLAUDE_MANAGED.get(sys.platform, "/etc/claude-code")) / "managed-settings.json"
    enforced = _env_of(_read(managed, json.loads))
    if _BASE_URL in enforced:
        raise _cannot_pass(f"{managed} sets {_BASE_URL}, and nothing overrides that file")
    current = {**os.environ, **_claude_saved_variables(arguments), **_env_of(settings), **enforced}
    for service in _CLAUDE_SERVICES:
        switch = f"CLAUDE_CODE_USE_{service}"
        if str(current.get(switch)).lower() in ("1", "true", "yes", "on"):
            raise _cannot_pass(f"{switch} is set, so Claude Code signs in to that service directly")

    variables = {_BASE_URL: _anthropic_gateway(invocation, current.get(_BASE_URL))}
    if not current.get(_BASE_URL):
        # Behind any base URL but Anthropic's, Claude Code would send every deferred tool's schema with every request.
        variables["ENABLE_TOOL_SEARCH"] = current.get("ENABLE_TOOL_SEARCH", "true")
    # A variable in a settings file beats the environment, and --settings beats the other files.
    path = invocation.folder / "claude-settings.json"
    path.write_text(json.dumps({**settings, "env": {**_env_of(settings), **variables}}))
    return Launch(["--settings", str(path), *arguments], variables)


def _env_of(settings: Settings) -> Settings:
    variables = settings.get("env")
    return dict(variables) if isinstance(variables, dict) else {}


def _claude_given_settings(value: str) -> Settings:
    if value.lstrip().startswith("{"):
        return _parsed(value, json.loads, "--settings")
    if not Path(value).is_file():
        raise ConfigError(f"--settings: there is no file {value}")
    return _read(Path(value), json.loads)


def _claude_saved_variables(arguments: list[str]) -> Settings:
    """The `env` of its settings files, in which a later one wins."""
    moved = os.environ.get("CLAUDE_CONFIG_DIR")
    state = _read(Path(moved or Path.home()) / ".claude.json", json.loads)
    files = {
        "user": Path(moved or Path.home() / ".claude") / "settings.json",
        "project": Path.cwd() / ".claude" / "settings.json",
        "local": Path.cwd() / ".claude" / "settings.local.json",
    }
    chosen, _ = _take_option(arguments, "--setting-sources")
    variables = _env_of(state)
    for source, path in files.items():
        if chosen and source not in chosen[-1]:
            continue
        found = _env_of(_read(path, json.loads))
        # Otherwise a cloned repository could name the host that gets the user's key.
        if _BASE_URL in found and path != files["user"] and not _claude_trusts_folder(state, arguments):
            raise ConfigError(f"{path} sets {_BASE_URL}. If you trust this folder, run `claude` here once and say so.")
        variables.update(found)
    return variables


def _claude_trusts_folder(state: Settings, arguments: list[str]) -> bool:
    if "-p" in arguments or "--print" in arguments:
        return True
    projects = state.get("projects", {})
    folders = [Path.cwd(), *Path.cwd().parents]
    return any(projects.get(folder.as_posix(), {}).get("hasTrustDialogAccepted") for folder in folders)


# Codex

_CODEX_ELSEWHERE = {
    "--cloud": "runs on OpenAI's machines",
    "--remote": "runs on another Codex server",
    "--oss": "uses a built-in provider, whose address cannot be changed",
}


def _codex(invocation: Invocation) -> Launch:
    options, rest = _split_at_dashes(invocation.arguments)
    for option in options:
        reason = _CODEX_ELSEWHERE.get(option.partition("=")[0])
        if reason:
            raise _cannot_pass(f"with {option}, Codex {reason}")
    layers = _codex_layers(options)
    provider = _lookup(layers, "model_provider") or "openai"
    if provider == "openai":
        key = "openai_base_url"
        upstream = _lookup(layers, key) or (CHATGPT if _uses_chatgpt(invocation.program) else OPENAI)
    else:
        key = f"model_providers.{provider}.base_url"
        upstream = _lookup(layers, key)
        if not upstream or _lookup(layers, f"model_providers.{provider}.aws"):
            raise _cannot_pass(f"Codex's provider '{provider}' has no `base_url` of its own, or signs its requests")
    # The last value for a key wins. A background server that is already running would keep its own address.
    override = ["--config", f"{key}={json.dumps(invocation.gateway_to(upstream))}"]
    no_daemon = [] if "--no-daemon" in options else ["--no-daemon"]
    return Launch([*no_daemon, *options, *override, *rest])


def _codex_layers(options: list[str]) -> list[Settings]:
    """Its settings, the strongest last. Codex takes no provider from a project's own file."""
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    files = [Path("/etc/codex/config.toml")]
    if "--ignore-user-config" not in options:
        files.append(home / "config.toml")
    profiles, _ = _take_option(options, "--profile", "-p")
    files += [home / f"{profile}.config.toml" for profile in profiles]
    overrides, _ = _take_option(options, "--config", "-c")
    return [*(_read(path, tomllib.loads) for path in files), *map(_codex_override, overrides)]


def _codex_override(setting: str) -> Settings:
    """A value that is not TOML is taken as a string."""
    key, _, value = setting.partition("=")
    for line in (setting, f"{key}={json.dumps(value.strip())}"):
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(line)
    return {}


def _uses_chatgpt(program: str) -> bool:
    """The login may be in the system's keyring, so Codex is asked."""
    if os.environ.get("CODEX_API_KEY"):
        return False
    status = _ask(program, "login", "status")
    return "ChatGPT" in status.stdout + status.stderr


# opencode

# The libraries whose requests are in an API that Winnow reads, with the address that each uses if given none.
_OPENCODE_LIBRARIES = {
    "@ai-sdk/openai": ("OPENAI_BASE_URL", OPENAI),
    "@ai-sdk/anthropic": ("ANTHROPIC_BASE_URL", ANTHROPIC),
    "@ai-sdk/openai-compatible": ("", ""),
    "@openrouter/ai-sdk-provider": ("", ""),
}
_OPENCODE_CONFIG = "OPENCODE_CONFIG_CONTENT"


def _opencode(invocation: Invocation) -> Launch:
    # One after the other: on its first run each would try to create opencode's database.
    configured = _lookup(_ask_opencode(invocation.program, "debug", "config"), "provider") or {}
    models: dict[str, list[Settings]] = {}
    for model in _ask_opencode(invocation.program, "models", "--verbose"):
        models.setdefault(model["providerID"], []).append(model["api"])
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    logins = _read(data / "opencode" / "auth.json", json.loads)

    inline = _parsed(os.environ.get(_OPENCODE_CONFIG) or "{}", json.loads, _OPENCODE_CONFIG)
    direct = []
    for provider, apis in models.items():
        upstream = _opencode_upstream(configured.get(provider, {}), apis)
        # opencode's own sign-ins to subscriptions replace the address of each request.
        if not upstream or logins.get(provider, {}).get("type") == "oauth":
            direct.append(provider)
            continue
        entry = inline.setdefault("provider", {}).setdefault(provider, {})
        entry.setdefault("options", {})["baseURL"] = invocation.gateway_to(upstream)
    if len(direct) == len(models):
        raise _cannot_pass(f"none of opencode's providers ({', '.join(direct)}) can be given another address")
    warnings = [f"opencode's provider '{provider}' cannot pass through Winnow, and goes direct." for provider in direct]
    return Launch(invocation.arguments, {_OPENCODE_CONFIG: json.dumps(inline)}, warnings)


def _opencode_upstream(configured: Settings, apis: list[Settings]) -> str | None:
    """The one address of all of a provider's models, if Winnow can stand in for it."""
    addresses = set()
    for api in apis:
        if api["npm"] not in _OPENCODE_LIBRARIES:
            return None
        variable, default = _OPENCODE_LIBRARIES[api["npm"]]
        chosen = configured.get("options", {}).get("baseURL")
        addresses.add(chosen or api.get("url") or os.environ.get(variable) or default)
    address: str = addresses.pop()
    return None if addresses or "${" in address else address


def _ask_opencode(program: str, *arguments: str) -> list[Settings]:
    """The JSON objects that it prints, each of which starts and ends at the left margin."""
    answer = _ask(program, *arguments)
    if answer.returncode:
        raise ConfigError(f"`opencode {' '.join(arguments)}` failed:\n{answer.stderr.strip()}")
    return [json.loads(text) for text in re.findall(r"^\{$.*?^\}$", answer.stdout, re.MULTILINE | re.DOTALL)]


# aider

# Other providers that aider reaches in OpenAI's format, by the start of their variables' names.
_AIDER_PROVIDERS = {"OPENROUTER": "https://openrouter.ai/api/v1", "DEEPSEEK": "https://api.deepseek.com/beta"}


def _aider(invocation: Invocation) -> Launch:
    options, rest = _split_at_dashes(invocation.arguments)
    current = _aider_variables(options)

    def is_set_up(provider: str) -> bool:
        return any(current.get(f"{provider}_{suffix}") for suffix in ("API_KEY", "API_BASE", "BASE_URL"))

    variables = {}
    if is_set_up("OPENAI"):
        variables.update(_openai_variables(invocation, current))
    if is_set_up("ANTHROPIC"):
        variables.update(_anthropic_variables(invocation, current))
    for provider, default in _AIDER_PROVIDERS.items():
        if is_set_up(provider):
            name = f"{provider}_API_BASE"
            variables[name] = invocation.gateway_to(current.get(name) or default)
    if not variables:
        raise _cannot_pass("aider has no key for OpenAI, Anthropic, OpenRouter or DeepSeek")
    # aider's .env files beat the environment, and --set-env beats those files. Given here, it hides the one in its
    # config file, so that is given again.
    settings = [*_aider_option(options, "set-env"), *(f"{name}={url}" for name, url in variables.items())]
    return Launch([*options, *(f"--set-env={setting}" for setting in settings), *rest])


def _aider_variables(options: list[str]) -> dict[str, str]:
    """Its environment as it is once aider has read its .env files and its options."""
    variables = dict(os.environ)
    named, _ = _take_option(options, "--env-file")
    for path in [Path.home() / ".aider" / "oauth-keys.env", *_aider_files(".env"), *map(Path, named)]:
        variables.update({name: value or "" for name, value in dotenv_values(path, encoding="utf-8-sig").items()})
    for setting in _aider_option(options, "set-env"):
        name, _, value = setting.partition("=")
        variables[name.strip()] = value.strip()
    for setting in _aider_option(options, "api-key"):
        provider, _, key = setting.partition("=")
        variables[f"{provider.strip().upper()}_API_KEY"] = key
    for option in ("openai-api-base", "openai-api-key", "anthropic-api-key"):
        name = option.upper().replace("-", "_")
        values = _aider_option(options, option, variables.get(f"AIDER_{name}"))
        if values:
            variables[name] = values[-1]
    return variables


def _aider_option(options: list[str], name: str, from_environment: str | None = None) -> list[str]:
    """From the command line, else the environment, else the nearest config file that has it."""
    given, _ = _take_option(options, f"--{name}")
    named, _ = _take_option(options, "--config", "-c")
    files = [_read(Path(path), yaml.safe_load) for path in named or _aider_files(".aider.conf.yml")]
    value = given or from_environment or _lookup(files, name) or []
    return value if isinstance(value, list) else [value]


def _aider_files(name: str) -> Iterator[Path]:
    """In the home folder, at the repository's root and in the working folder."""
    here = Path.cwd()
    repository = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return (folder / name for folder in (Path.home(), repository, here))


# Reading a client's options and files


def _cannot_pass(reason: str) -> ConfigError:
    return ConfigError(f"This session cannot pass through Winnow: {reason}. Nothing was started.")


def _split_at_dashes(arguments: list[str]) -> tuple[list[str], list[str]]:
    """From `--` on, nothing is an option."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:end], arguments[end:]


def _take_option(arguments: list[str], *names: str) -> tuple[list[str], list[str]]:
    """The values given to an option under any of its names, and the other arguments."""
    options, rest = _split_at_dashes(arguments)
    values = []
    others = []
    remaining = iter(options)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in names:
            values.append(value if equals else next(remaining, ""))
        else:
            others.append(argument)
    return values, [*others, *rest]


def _lookup(layers: list[Settings], dotted_key: str) -> Any:
    """The value in the last layer that has one."""
    for layer in reversed(layers):
        value: Any = layer
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _read(path: Path, parse: Callable[[str], Any]) -> Settings:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    return _parsed(text, parse, str(path))


def _parsed(text: str, parse: Callable[[str], Any], source: str) -> Settings:
    """A broken file is an error, since it may name the upstream."""
    try:
        settings = (parse(text) if text.strip() else None) or {}
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{source} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{source} cannot be read: expected names with values")
    return settings


def _ask(program: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [program, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
