"""Winnow as users install it: outside the checkout, with only its core dependencies, and with no network."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.conversations import chat
from harness.servers import running
from tests.conftest import need, need_program

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-cache-dir"]
# Loaded at the start of every Python of the new environment. It ends the process, so no fallback can hide the attempt.
LOOPBACK_ONLY = """
import os, sys

def refuse(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host != "127.0.0.1":
        print("Tried to reach", host, file=sys.stderr, flush=True)
        os._exit(3)

sys.addaudithook(refuse)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def dependencies(package, extras=frozenset(), found=None):
    """All that installing `package` brings, by name, as this environment has it."""
    found = {} if found is None else found
    for wanted in map(Requirement, package.requires or []):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            name = canonicalize_name(wanted.name)
            if name not in found or wanted.extras:
                found[name] = distribution(name)
                dependencies(found[name], wanted.extras, found)
    return found


class Install:
    """A new environment with a wheel in it. Its dependencies are links to ours, which takes no download."""

    def __init__(self, wheel, folder):
        self.folder, prefix = folder, folder / "venv"
        venv.create(prefix, symlinks=True)
        run(*PIP, "--python", prefix / "bin" / "python", "install", *OFFLINE, "--no-compile", wheel)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
        self.dependencies = dependencies(Distribution.at(next(packages.glob("winnow_gateway-*.dist-info"))))
        roots = {package.locate_file(file.parts[0]) for package in self.dependencies.values() for file in package.files}
        for root in roots:
            if root.name not in ("..", "__pycache__") and not (packages / root.name).exists():
                (packages / root.name).symlink_to(root)
        (packages / "loopback_only.py").write_text(LOOPBACK_ONLY)
        (packages / "loopback_only.pth").write_text("import loopback_only\n")
        self.winnow = prefix / "bin" / "winnow"
        self.environment = {"PATH": os.defpath, "HOME": str(folder), "TMPDIR": str(folder), "PYTHONUTF8": "1"}


def built_wheel(folder):
    """By way of the source distribution, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", folder, ROOT)


def git_url(folder):
    need_program("git")
    need((ROOT / ".git").exists(), "needs a git checkout")
    run(*PIP, "wheel", *OFFLINE, "--no-build-isolation", "--wheel-dir", folder, f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module", params=[built_wheel, git_url])
def install(request, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    request.param(wheels)
    return Install(next(wheels.glob("*.whl")), tmp_path_factory.mktemp("elsewhere"))


def test_the_demo_shows_the_saving_on_one_screen_and_leaves_nothing_behind(install):
    before = set(install.folder.iterdir())
    # What the user has set for their own gateway is none of the demo's business.
    environment = install.environment | {"WINNOW_KEYS": "ines=0123456789abcdef", "WINNOW_HOME": str(install.folder)}
    screen = run(install.winnow, "demo", cwd=install.folder, env=environment)
    found = re.findall(r"^(\w.*?) +[█░·]+ +([\d,]+) +\d+% (yes|no)$", screen, re.MULTILINE)
    sent = {label: int(tokens.replace(",", "")) for label, tokens, _ in found}
    answered = {label for label, _, answer in found if answer == "yes"}
    assert answered == {"without Winnow", "auto (default)", "dycp"}
    assert sent["newest only"] <= sent["auto (default)"] < sent["without Winnow"] / 2
    assert re.search(r"replied\s<recall>\d+</recall>", screen)
    assert len(screen.splitlines()) <= 22
    assert max(map(len, screen.splitlines())) <= 80
    assert set(install.folder.iterdir()) == before


def test_serve_needs_no_configuration_and_has_the_built_in_policies_and_the_dashboard(install, home):
    with (
        running(home, [install.winnow, "serve"], env=install.environment, cwd=install.folder) as gateway,
        httpx.Client(base_url=gateway.url, trust_env=False, timeout=120) as client,
    ):
        for policy in ("auto", "dycp", "acm", "recent", "off"):
            headers = {"x-winnow-policy": policy, "x-winnow-budget": "3000"}
            reply = client.post("/v1/chat/completions", json={"model": "demo", "messages": chat(60)}, headers=headers)
            assert (reply.status_code, reply.headers.get("x-winnow-fallback")) == (200, None)
            received = re.search(r"of ([\d,]+) tokens", reply.json()["choices"][0]["message"]["content"])[1]
            assert (int(received.replace(",", "")) <= 3000) == (policy != "off")
        assert client.get("/dashboard", follow_redirects=True).status_code == 200
    assert str(install.folder) in gateway.output(), "the configuration is not the installed one"


def test_the_library_is_in_the_wheel_with_its_types(install, home):
    code = """
import pathlib, winnow
assert pathlib.Path(winnow.__file__).with_name("py.typed").exists()
print(winnow.__file__)
messages = [{"role": role, "content": f"Line {n} of the talk."} for n in range(2000) for role in ("assistant", "user")]
assert 0 < winnow.prune(messages[1:], model="gpt-5", budget="3k").tokens_out <= 3000
"""
    environment = install.environment | {"WINNOW_HOME": str(home)}
    assert str(install.folder) in run(install.winnow.with_name("python"), "-c", code, cwd=home, env=environment)


def test_the_core_brings_no_torch_and_every_dependency_is_pinned(install):
    pinned = {Requirement(line).name for line in (ROOT / "requirements" / "core.txt").read_text().splitlines()}
    assert {"numpy", "wordllama"} <= set(install.dependencies) <= pinned
    assert not {"torch", "transformers", "sentence-transformers", "spacy"} & pinned
