"""Records, files and commands for the audit's tests and benchmark."""

import json
import secrets
import time
from contextlib import closing

import httpx
from typer.testing import CliRunner

from gateway.audit.log import AuditLog
from gateway.audit.record import VERSION, Record, bounded, pack_plan, reported, stored_text, timestamp
from gateway.cli.main import app
from gateway.config.settings import AuditSettings
from gateway.conversation import Conversation, Message, Plan
from gateway.errors import WinnowError
from gateway.policies.notes import rewrite

PRICE = {"input": 2.0, "cache_read": 0.2}


def facts(tokens_in=1000, tokens_out=400, cost=0.4, cost_without=1.0, measured=True, age=0, **fields):
    """The record of a served request of three messages, of which the last was kept."""
    messages = [Message.of("user", "one"), Message.of("assistant", "two"), Message.of("user", "three")]
    conversation = fields.pop("conversation", Conversation(messages, [tokens_in - tokens_out, 0, tokens_out]))
    plan = fields.pop("plan", Plan((2,), tokens_out, "relevant spans"))
    usage = fields.pop("usage", None)
    store_text = fields.pop("store_text", None)
    tokens_in = conversation.total if conversation else 0
    tokens_out = plan.tokens if plan else tokens_in
    usual = {
        "v": VERSION,
        "time": timestamp(fields.pop("time", time.time() - age)),
        "request_id": secrets.token_hex(12),
        "api": "chat",
        "client": "app",
        "model": bounded(fields.pop("model", "m")),
        "policy": "dycp",
        "stream": False,
        "shadow": False,
        "status": 200,
        "error": None,
        "fallback": None,
        "retries": 0,
        "tokens_in": tokens_in,
        "tokens_out": tokens_out,
        "tokens_saved": tokens_in - tokens_out,
        "overhead_ms": 1.0,
        "ttft_ms": 100.0,
        "duration_ms": 0.0,
        "prompt_tokens": usage and usage.prompt,
        "cached_tokens": usage and usage.cached,
        "cost": cost,
        "cost_without": cost_without,
        "measured": measured,
        "usage": usage and reported(usage),
        "plan": plan and pack_plan(conversation, plan),
        "text": store_text and stored_text(conversation, plan, rewrite(conversation, plan), store_text == "full"),
    }
    return Record(**{**usual, **fields})


def refused(status, **fields):
    return facts(cost=None, cost_without=None, measured=False, status=status, ttft_ms=None, **fields)


def write_log(home, *all_facts, **settings):
    """Through the real writer. Gives the folder."""
    with closing(AuditLog(AuditSettings(console=False, **settings), home)) as log:
        for each in all_facts:
            log.write(each)
    return log.folder


def lines_of(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_bytes().splitlines()]


def run(*args, stdin=None):
    result = CliRunner().invoke(app, list(map(str, args)), input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_json(*args):
    return json.loads(run(*args, "--json").stdout)


def complaint(*args):
    """What the user is told of a command that must fail."""
    result = CliRunner().invoke(app, list(map(str, args)))
    assert isinstance(result.exception, WinnowError), result.exception or result.output
    return str(result.exception)


def ask(gateway, messages, model="m", headers=None, **fields):
    body = json.dumps({"model": model, "messages": messages, **fields})
    url = f"{gateway.url}/v1/chat/completions"
    return httpx.post(url, content=body, headers=headers, timeout=120, trust_env=False, verify=False)


def get(gateway, path, **options):
    return httpx.get(gateway.url + path, timeout=120, trust_env=False, verify=False, **options)


def saved(path, value):
    path.write_text(json.dumps(value))
    return path


def saved_lines(path, values):
    path.write_text("".join(f"{json.dumps(value)}\n" for value in values))
    return path
