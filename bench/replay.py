"""How long `winnow replay` takes to find and replay a hundred sessions of coding agents.

python -m bench.replay --suites FOLDER
"""

import argparse
import json
import os
import subprocess
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.suites import add_suites_option, read_suite
from gateway.config.files import SHIPPED
from gateway.search.lexicon import load_lexicon
from harness.logs import Session, claude_code, codex
from harness.servers import winnow

# For each client: how it logs, where, under which model, and that model's tokens for each of Winnow's.
CLIENTS = {
    "claude": (claude_code, ".claude/projects/bench/{}.jsonl", "claude-sonnet-4-5", 1.25),
    "codex": (codex, ".codex/sessions/2027/01/04/rollout-{}.jsonl", "gpt-5", 1.0),
}


def write_session(folder, source, number):
    """The suite has fewer sessions than are needed. Each copy's text differs, so that none is found in a cache."""
    write, path, model, density = CLIENTS["codex" if "codex" in source["client"].lower() else "claude"]
    messages = [
        {**message, "content": f"{message['content']} ({number})"} if message.get("content") else message
        for message in source["messages"]
    ]
    session = Session(messages, str(number), model, source["prefix"], density, tuple(source["expired"]))
    file = folder / path.format(number)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{json.dumps(record)}\n" for record in write(session)))
    return file.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_suites_option(parser)
    parser.add_argument("--sessions", type=int, default=100)
    args = parser.parse_args()
    sources = islice(cycle(read_suite(args.suites, "sessions")), args.sessions)
    with TemporaryDirectory() as name:
        folder = Path(name)
        size = sum(write_session(folder, source, number) for number, source in enumerate(sources))
        load_lexicon(folder / "winnow" / "cache")
        places = {"CLAUDE_CONFIG_DIR": ".claude", "CODEX_HOME": ".codex", "WINNOW_HOME": "winnow", "HOME": "."}
        environment = os.environ | {variable: str(folder / place) for variable, place in places.items()}
        before = os.times()
        started = time.perf_counter()
        subprocess.run(winnow("replay", "--config", SHIPPED / "config.yaml"), env=environment, check=True)
        seconds = time.perf_counter() - started
        processor = os.times().children_user - before.children_user
    print(f"\n{args.sessions} sessions, {size / 1e6:.0f} MB: {seconds:.1f} s, of which {processor:.1f} s of CPU")


if __name__ == "__main__":
    main()
