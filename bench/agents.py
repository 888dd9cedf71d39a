"""Real opencode and aider through `winnow wrap`, for one long session each against a scripted model.

    scripts/clients all
    python -m bench.agents [opencode] [aider]

Each session runs twice, with and without --shadow, so that the provider's two bills can be compared. It fails if the
provider would refuse a request, if the model lacks something that it needs, or if the edit is not made.
A budget makes sure that the history is cut. The tests run Claude Code and Codex. opencode needs ripgrep.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from bench.peers import row, table
from bench.yardstick import DIRECT, GATEWAY_CONFIG
from bench.yardstick.messages import flatten, pairing_faults, text_of
from bench.yardstick.provider import Meter, running_provider
from harness.sandbox import KEY, ROOT, Sandbox, has_network, without_network
from harness.scenario import (
    ERRAND,
    FINDING,
    LAST_TASK,
    MODULES,
    NESTED_RULE,
    NEW_LINE,
    OLD_LINE,
    RATES,
    SKILL_RULE,
    SUMMARY,
    TASKS,
    write_project,
)

MODEL = "cached"


def say(words):
    return {"role": "assistant", "content": words}


class Session:
    def __init__(self, sandbox, options):
        self.sandbox = sandbox
        config = yaml.safe_load(GATEWAY_CONFIG.read_text())
        # Unlike a route's budget, a policy's gives way to a compaction that is one huge message.
        config["defaults"]["policy"] = "lean.yaml"
        sandbox.write(sandbox.home / "lean.yaml", f"budget: {self.BUDGET}")
        sandbox.write(sandbox.home / "winnow.yaml", yaml.safe_dump(config))
        self.options = ["--config", sandbox.home / "winnow.yaml", *options]
        self.faults = []
        self.compactions = 0
        self.calls = 0
        self.prompt = ""
        self._script = self.script()

    def answer(self, messages):
        self.faults += pairing_faults(messages)
        self.prompt = flatten(messages)
        return self.aside(messages) or next(self._script)

    def aside(self, messages):
        """The reply to a request outside the main conversation. Both clients compact under a prompt of its own."""
        if "summariz" not in text_of(messages[0])[:200]:
            return None
        self.compactions += 1
        return say(SUMMARY)

    def expect(self, *texts):
        self.faults += [f"not in view: {text}" for text in texts if not self.sees(text)]

    def sees(self, text):
        return " ".join(text.split()) in self.prompt

    def command(self, *arguments):
        with self.sandbox.wrapped(*arguments, options=self.options) as process:
            process.communicate()
        if process.returncode:
            raise SystemExit(self.sandbox.errors.read_text())


class Opencode(Session):
    """It has no deferred tools."""

    BUDGET = 90_000

    def call(self, name, /, **arguments):
        self.calls += 1
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {**say(None), "tool_calls": [{"id": f"call_{self.calls}", "type": "function", "function": function}]}

    def read(self, path):
        return self.call("read", filePath=str(self.sandbox.project / path))

    def script(self):
        yield self.call("skill", name="release-notes")
        yield self.read(RATES)
        yield self.call("task", description="Find the oldest module", prompt=ERRAND, subagent_type="general")
        for task, paths in enumerate(MODULES):
            for path in paths:
                yield self.read(path)
            if task < len(TASKS) - 1:
                yield say(f"Survey {task} is finished.")
        if not self.sees(OLD_LINE):
            yield self.read(RATES)
        self.expect(*TASKS, SKILL_RULE, NESTED_RULE, FINDING, OLD_LINE)
        yield self.call("edit", filePath=str(self.sandbox.project / RATES), oldString=OLD_LINE, newString=NEW_LINE)
        yield say("The surcharge is raised.")
        self.expect(SUMMARY)
        while True:
            yield say("I raised the night surcharge.")

    def aside(self, messages):
        return super().aside(messages) or (say(FINDING) if ERRAND in text_of(messages[1]) else None)

    def configure(self, window):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": DIRECT, "apiKey": KEY},
            "models": {MODEL: {"limit": {"context": window, "output": 4000}}},
        }
        config = {"provider": {"own": provider}, "enabled_providers": ["own"], "model": f"own/{MODEL}"}
        self.sandbox.write("opencode.json", json.dumps(config))

    def run(self):
        write_project(self.sandbox, ".opencode/skills", "AGENTS.md")
        self.configure(window=1_000_000)
        self.command("run", "--title", "Survey", TASKS[0])
        for task in TASKS[1:]:
            self.command("run", "--continue", task)
        # A window smaller than even the pruned history makes it compact.
        self.configure(window=20_000)
        self.command("run", "--continue", LAST_TASK)


class Aider(Session):
    """It has no tools, skills or subagents. Its history is a chat, and files come anew in each request."""

    BUDGET = 40_000
    TURNS = 24

    def script(self):
        for path in [path for paths in MODULES for path in paths][: self.TURNS]:
            yield say(f"This is what one module holds:\n\n{(self.sandbox.project / path).read_text()}")
        self.expect(TASKS[0], TASKS[-1], NESTED_RULE, OLD_LINE)
        yield say(f"{RATES}\n```python\n<<<<<<< SEARCH\n{OLD_LINE}\n=======\n{NEW_LINE}\n>>>>>>> REPLACE\n```\n")
        self.expect(SUMMARY)
        yield say("I raised the night surcharge.")

    def run(self):
        sandbox = self.sandbox
        write_project(sandbox, "skills", "CONVENTIONS.md")
        # aider's .env beats the environment, so this is where its users set an upstream.
        sandbox.write(".env", f"OPENAI_API_BASE={DIRECT}\nOPENAI_API_KEY={KEY}\n")
        model = {"max_input_tokens": 1_000_000, "max_output_tokens": 4000, "litellm_provider": "openai", "mode": "chat"}
        sandbox.write(".aider.model.metadata.json", json.dumps({f"openai/{MODEL}": model}))
        quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--yes-always", "--no-stream"]
        files = ["--no-git", "--no-auto-lint", "--read", "billing/CONVENTIONS.md", RATES]
        common = ["--model", f"openai/{MODEL}", "--edit-format", "diff", *quiet, *files]
        lines = [TASKS[0], *(f"Show me module {number}." for number in range(1, self.TURNS)), TASKS[-1]]
        with sandbox.wrapped(*common, "--max-chat-history-tokens=500000", options=self.options) as process:
            process.communicate("\n".join([*lines, "/exit", ""]))
        # With its usual small allowance for history, it summarises what it restores.
        self.command(*common, "--restore-chat-history", "--max-chat-history-tokens=4000", "--message", LAST_TASK)


async def measure(client, *options):
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder), client)
        session = {"opencode": Opencode, "aider": Aider}[client](sandbox, options)
        async with running_provider() as provider:
            provider.meter = Meter(MODEL)
            provider.answer = session.answer
            await asyncio.to_thread(session.run)
        if NEW_LINE not in (sandbox.project / RATES).read_text():
            session.faults.append("the edit was not made")
        if not session.compactions:
            session.faults.append("the client never compacted")
    return provider, session.faults


async def main(clients):
    table("client", "requests", "direct requests", "tokens forwarded", "bill", "faults")
    found = []
    for client in clients:
        pruned, faults = await measure(client)
        whole, own_faults = await measure(client, "--shadow")
        faults += [f"in shadow: {fault}" for fault in own_faults]
        shares = (pruned.meter.tokens / whole.meter.tokens, pruned.meter.bill / whole.meter.bill)
        row(client, len(pruned.received), len(whole.received), *shares, "; ".join(faults))
        found += faults
    return bool(found)


if __name__ == "__main__":
    if has_network():
        sys.exit(subprocess.call(without_network(sys.executable, "-m", "bench.agents", *sys.argv[1:]), cwd=ROOT))
    sys.exit(asyncio.run(main(sys.argv[1:] or ["opencode", "aider"])))
