"""The settings that a running gateway can take anew: the config with its policies, and a file of keys."""

import os
import re
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gateway.config.settings import ADMIN_VARIABLE, CLIENTS_VARIABLE, Config, load_config
from gateway.errors import ConfigError, described

_STDERR = 2
_ASSIGNMENT = re.compile(r"""(export\s+)?(?P<name>[A-Za-z_]\w*)\s*=\s*(?P<quote>["']?)(?P<value>[^\0"']*)(?P=quote)""")


@dataclass(frozen=True)
class Settings:
    config: Config
    variables: Mapping[str, str | None]
    """What the keys file makes of the environment. None removes a variable that it once had."""

    def export(self) -> None:
        """litellm reads a cloud's credentials from the environment."""
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


Reload = Callable[[Settings], str | None]
"""Puts settings in force, or says why it could not."""


class SettingsFiles:
    """Reads the settings at the start, and again for each reload."""

    def __init__(self, config_path: Path | None, keys_path: Path | None) -> None:
        self._keys_path = keys_path
        self._inherited = dict(os.environ)
        variables = self._read_keys()
        os.environ.update(variables)
        self.current = Settings(load_config(config_path), variables)
        """Those in force."""

    def reload(self, apply: Reload) -> str | None:
        """The problem, if the current settings have to stay."""
        try:
            settings = self._read_again()
        except Exception as error:
            return described(error)
        problem = apply(settings)
        if problem is None:
            self.current = settings
            # For workers that are started later.
            settings.export()
        return problem

    def _read_again(self) -> Settings:
        """Changes nothing. Raises ConfigError if the files are not fit to replace the current settings."""
        old = self.current.config
        variables = self._read_keys()
        environment = {**self._inherited, **variables}
        config = load_config(old.path, environment)
        # A file that is caught half written must not open the gateway to everyone.
        if old.client_keys and not config.client_keys:
            raise ConfigError(f"{self._keys_path} no longer sets {CLIENTS_VARIABLE}. To do without keys, restart.")
        if old.admin_key and not config.admin_key:
            raise ConfigError(f"{self._keys_path} no longer sets {ADMIN_VARIABLE}. To do without it, restart.")
        if (config.store, config.audit) != (old.store, old.audit):
            raise ConfigError(f"{config.path}: a change under `store` or `audit` needs a restart.")
        names = {*self.current.variables, *variables}
        return Settings(config, {name: environment.get(name) for name in names})

    def _read_keys(self) -> dict[str, str]:
        """Lines of NAME=VALUE. A line that is not understood is an error, since it may be the one that sets a guard."""
        if self._keys_path is None:
            return {}
        try:
            text = self._keys_path.read_text("utf-8-sig")
        except OSError as error:
            raise ConfigError(f"{self._keys_path} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ConfigError(f"{self._keys_path} is not UTF-8 text. Save it as that.") from None
        variables = {}
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if not line or line.startswith("#"):
                continue
            found = _ASSIGNMENT.fullmatch(line)
            if found is None or " #" in line:
                raise ConfigError(f"{self._keys_path}, line {number}: expected NAME=VALUE, with nothing after it")
            if found["name"] in variables:
                raise ConfigError(f"{self._keys_path}, line {number}: an earlier line sets the same variable")
            variables[found["name"]] = found["value"]
        return variables


def reload_message(problem: str | None) -> str:
    if problem:
        return f"winnow: The settings were not reloaded, and the old ones stay in force. {problem}"
    return "winnow: Routes, policies and keys were reloaded."


def on_hangup(action: Callable[[], None]) -> None:
    """SIGHUP asks for a reload. A terminal that closes sends it too, and that still stops the gateway."""
    if sys.platform == "win32":
        return
    on_terminal = os.isatty(_STDERR)

    def handle(*_: object) -> None:
        if on_terminal and not os.isatty(_STDERR):
            signal.raise_signal(signal.SIGTERM)
        else:
            action()

    signal.signal(signal.SIGHUP, handle)
