"""A place to run real coding agents: an empty home, a scratch project, dummy keys and no network but loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# scripts/clients installs them here. A copy on the PATH is never used: it may be any version.
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "winnow-ci"
PROGRAMS = {
    "claude": TOOLS / "clients/node_modules/.bin/claude",
    "codex": TOOLS / "clients/node_modules/.bin/codex",
    "opencode": TOOLS / "opencode/node_modules/.bin/opencode",
    "aider": TOOLS / "aider/bin/aider",
}
KEY = "dummy-key-for-the-stand-in"

_QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_AUTOUPDATER",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_MODELS_FETCH",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_SHARE",
)


def without_network(*command):
    """`command`, in a network namespace of its own."""
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return ["unshare", "--map-root-user", "--net", *with_loopback, *map(str, command)]


def has_network():
    return bool(subprocess.check_output(["ip", "route", "show"]).strip())


class Sandbox:
    def __init__(self, folder, client):
        if has_network():
            raise SystemExit("A real client runs only where there is no network. Start this through `without_network`.")
        self.client = client
        self.home = folder / "home"
        self.project = folder / "project"
        self.winnow_home = folder / "winnow"
        scratch = folder / "tmp"
        for each in (self.home, self.project, scratch):
            each.mkdir(parents=True)
        node = Path(shutil.which("node") or "/usr/bin/node").parent
        self.environment = {
            "HOME": str(self.home),
            "TMPDIR": str(scratch),
            "PATH": f"{PROGRAMS[client].parent}:{node}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT),
            "WINNOW_HOME": str(self.winnow_home),
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            **dict.fromkeys(_QUIET, "1"),
        }
        subprocess.run(["git", "init", "--quiet"], cwd=self.project, env=self.environment, check=True)

    def write(self, path, text):
        """`path` is in the project, unless it is absolute."""
        file = self.project / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def wrapped(self, *arguments, options=()):
        """Starts `winnow wrap CLIENT`, with pipes for its input and output. Its errors go to `self.errors`."""
        command = [sys.executable, "-m", "gateway", "wrap", *options, self.client, *arguments]
        with self.errors.open("a") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            return subprocess.Popen(command, cwd=self.project, env=self.environment, text=True, **pipes)

    @property
    def errors(self):
        return self.home.parent / "errors.txt"
