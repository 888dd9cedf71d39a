"""One long session of a real coding agent under `winnow wrap`, with a scripted model behind a strict stand-in.

It is run as a program, where there is no network: python -m tests.wrap.sessions CLIENT FOLDER [--shadow]
The session in shadow is signed in to a subscription, and the other has an API key. Both are dummies.
It writes what happened to FOLDER/session.json.
"""

import base64
import json
import re
import secrets
import sys
from datetime import UTC, datetime
from pathlib import Path

from bench.yardstick.sessions import strings
from harness.sandbox import KEY, Sandbox
from harness.scenario import (
    ERRAND,
    FINDING,
    LAST_TASK,
    MODULES,
    NEW_LINE,
    OLD_LINE,
    RATES,
    SUMMARY,
    TASKS,
    write_project,
)
from harness.standins import anthropic, responses
from harness.upstreams import chat_upstream

PRICE = {"input": 1, "cache_read": 0.1, "cache_write": 1.25}


def text_of(body):
    return "\n".join(strings(body))


class Model:
    """Plays the model's part in the main conversation, and answers a subagent and a compaction as they come."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.calls = []
        self.prompt = ""
        """The text of the request that is being answered."""
        self.step = ""
        self._script = self.script()

    def script(self):
        yield self.load_skill()
        yield self.read(RATES)
        yield self.find_tool()
        yield from self.delegate()
        for task, paths in enumerate(MODULES):
            for path in paths:
                yield self.read(path)
            if task < len(TASKS) - 1:
                yield self.say(f"Survey {task} is finished.")
        if stubs := re.findall(r"\[#(\d+) left out", self.prompt):
            self.step = "ask"
            yield self.say(f"<recall>{stubs[-1]}</recall>")
        # As a careful model does, it edits only what it can see.
        if OLD_LINE not in self.prompt:
            self.step = "read again"
            yield self.read(RATES)
        self.step = "edit"
        yield self.edit()
        self.step = "use the deferred tool"
        yield self.use_found_tool()
        yield self.say("The surcharge is raised.")
        self.step = "after the compaction"
        yield self.say("I raised the night surcharge.")

    def reply_to(self, request):
        body = request["received"].json
        self.prompt = text_of(body)
        self.step = "work"
        if self.is_compaction(body):
            self.step = "compaction"
            reply = self.summarise()
        elif self.is_subagent(request):
            self.step = "subagent"
            reply = self.say(FINDING)
        else:
            reply = next(self._script)
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.calls.append({"step": self.step, "headers": headers, "body": body})
        return reply


class ClaudeCode(Model):
    def __init__(self, sandbox):
        super().__init__(sandbox)
        self.provider = anthropic.Claude()

    async def handle(self, request):
        if request.path == "/v1/messages":
            self.provider.replies.clear()
            self.provider.replies.append(self.reply_to(request))
        return await self.provider.handle(request)

    def usages(self):
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return [[usage[name] for name in names] for usage in self.provider.usages]

    def call(self, name, **arguments):
        call = anthropic.tool_use(f"toolu_{secrets.token_hex(12)}", name, arguments)
        return [anthropic.thought(f"Next I use {name}, as step {len(self.calls)}."), call]

    def say(self, words):
        return [anthropic.text(words)]

    def read(self, path):
        return self.call("Read", file_path=str(self.sandbox.project / path))

    def edit(self):
        return self.call("Edit", file_path=str(self.sandbox.project / RATES), old_string=OLD_LINE, new_string=NEW_LINE)

    def load_skill(self):
        return self.call("Skill", skill="release-notes")

    def find_tool(self):
        return self.call("ToolSearch", query="select:CronList")

    def use_found_tool(self):
        return self.call("CronList")

    def delegate(self):
        yield self.call("Agent", description="Find the oldest module", prompt=ERRAND, run_in_background=False)

    def summarise(self):
        return self.say(f"<summary>{SUMMARY}</summary>")

    def is_subagent(self, request):
        return ERRAND in text_of(request["received"].messages[0])

    def is_compaction(self, body):
        newest = [message for message in body["messages"] if message["role"] == "user"][-1]
        return "<summary>" in text_of(newest) and SUMMARY not in text_of(newest)

    def run(self, url, options):
        sandbox = self.sandbox
        write_project(sandbox, ".claude/skills", "CLAUDE.md")
        # The user's upstream is in a settings file, which beats any variable.
        variables = {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ENABLE_TOOL_SEARCH": "true"}
        sandbox.write(sandbox.home / ".claude/settings.json", json.dumps({"env": variables}))
        sandbox.environment["CLAUDE_CODE_OAUTH_TOKEN" if "--shadow" in options else "ANTHROPIC_API_KEY"] = KEY
        formats = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
        permissions = ["--permission-mode", "acceptEdits", "--allowedTools", "Skill,Agent,CronList"]
        answers = []
        with sandbox.wrapped("-p", *formats, *permissions, options=options) as process:
            for task in (*TASKS, "/compact", LAST_TASK):
                message = {"type": "user", "message": {"role": "user", "content": task}}
                print(json.dumps(message), file=process.stdin, flush=True)
                events = map(json.loads, process.stdout)
                answers.append(next(event for event in events if event["type"] == "result").get("result"))
            process.communicate()
        return [answer for answer in answers if answer], [process.returncode]


class Codex(Model):
    SETTINGS = """
        check_for_update_on_startup = false
        approval_policy = "never"
        sandbox_mode = "danger-full-access"
        analytics.enabled = false
        feedback.enabled = false
        features = {daemon_auto_start = false, apps = false, plugins = false, shell_snapshot = false}
    """

    def __init__(self, sandbox):
        super().__init__(sandbox)
        self.provider = responses.Responder()

    async def handle(self, request):
        if (request.method, request.path) == ("POST", "/v1/responses"):
            self.provider.replies.clear()
            self.provider.replies.append(self.reply_to(request))
        return await self.provider.handle(request)

    def usages(self):
        found = []
        for response in self.provider.stored.values():
            details = response["usage"]["input_tokens_details"]
            read = details["cached_tokens"]
            written = details.get("cache_write_tokens", 0)
            found.append([response["usage"]["input_tokens"] - read - written, read, written])
        return found

    def execute(self, code):
        """Codex has one tool, which runs JavaScript that calls the others."""
        call = {"type": "custom_tool_call", "call_id": f"call_{secrets.token_hex(12)}", "name": "exec", "input": code}
        return [responses.reasoned(f"Step {len(self.calls)}."), call]

    def collaborate(self, name, **arguments):
        return [{**responses.called(f"call_{secrets.token_hex(12)}", name, arguments), "namespace": "collaboration"}]

    def say(self, words):
        return [responses.said(words)]

    def read(self, path):
        return self.execute(f'text((await tools.exec_command({{cmd: "cat {path}", login: false}})).output)')

    def edit(self):
        patch = f"*** Begin Patch\n*** Update File: {RATES}\n@@\n-{OLD_LINE}\n+{NEW_LINE}\n*** End Patch\n"
        return self.execute(f"text(await tools.apply_patch({json.dumps(patch)}))")

    def load_skill(self):
        return self.read(".agents/skills/release-notes/SKILL.md")

    def find_tool(self):
        return self.execute('text(ALL_TOOLS.filter(tool => tool.name.includes("goal")))')

    def use_found_tool(self):
        return self.execute('text(await tools[ALL_TOOLS.find(tool => tool.name.includes("get_goal")).name]({}))')

    def delegate(self):
        # Codex loads only the rules above its working folder, and leaves the others for the model to read.
        yield self.read("billing/AGENTS.md")
        yield self.collaborate("spawn_agent", task_name="oldest", message=ERRAND, fork_turns="none")
        while FINDING not in self.prompt:
            yield self.collaborate("wait_agent", timeout_ms=10_000)

    def summarise(self):
        return [{"type": "compaction", "encrypted_content": "gAAA" * 200}]

    def is_subagent(self, request):
        return request.headers["thread-id"] != request.headers["session-id"]

    def is_compaction(self, body):
        return body["input"][-1].get("type") == "compaction_trigger"

    def run(self, url, options):
        sandbox = self.sandbox
        write_project(sandbox, ".agents/skills", "AGENTS.md")
        addresses = f'openai_base_url = "{url}"\nchatgpt_base_url = "{url}/account/"'
        sandbox.write(sandbox.home / ".codex/config.toml", f"{addresses}\n{self.SETTINGS}")
        if "--shadow" in options:
            sandbox.write(sandbox.home / ".codex/auth.json", json.dumps(chatgpt_login()))
        else:
            sandbox.environment["CODEX_API_KEY"] = KEY
        resume = ["resume", "--last"]
        compact = ["--config", "model_auto_compact_token_limit=15000"]
        answers = []
        statuses = []
        for arguments in ([TASKS[0]], [*resume, TASKS[1]], [*resume, TASKS[2]], [*resume, *compact, LAST_TASK]):
            with sandbox.wrapped("exec", *arguments, options=options) as process:
                answers.append(process.communicate()[0].strip())
            statuses.append(process.returncode)
        return answers, statuses


def chatgpt_login():
    """What Codex keeps after a sign-in. Only the provider would check the token's signature."""
    claims = {"https://api.openai.com/auth": {"chatgpt_plan_type": "plus", "chatgpt_account_id": "dummy"}}
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    tokens = {"id_token": f"e30.{payload}.e30", "access_token": KEY, "refresh_token": KEY, "account_id": "dummy"}
    return {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}


def main(client, folder, *options):
    folder = Path(folder)
    sandbox = Sandbox(folder, client)
    model = {"claude": ClaudeCode, "codex": Codex}[client](sandbox)
    # A price of its own keeps the session's cuts apart from changes in providers' price lists.
    config = folder / "config.yaml"
    config.write_text(json.dumps({"defaults": {"price": PRICE}, "models": {}}))
    with chat_upstream(model.handle) as upstream:
        answers, statuses = model.run(upstream.url, ["--config", config, *options])
    happened = {
        "answers": answers,
        "statuses": statuses,
        "errors": sandbox.errors.read_text(),
        "refusals": model.provider.refusals,
        "calls": model.calls,
        "usages": model.usages(),
        "rates": (sandbox.project / RATES).read_text(),
    }
    (folder / "session.json").write_text(json.dumps(happened))


if __name__ == "__main__":
    main(*sys.argv[1:])
