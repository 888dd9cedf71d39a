"""First-token time on a real Ollama, direct and through Winnow. Run it on an idle machine, with `ollama` on the PATH.

python -m bench.first_token
"""

import argparse
import time
from bisect import bisect_left
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import openai
import psutil

from bench.scores import interval, shown
from bench.suites import add_suites_option, read_suite
from gateway.search.tokens import PER_MESSAGE, count
from harness.conversations import assistant, user
from harness.ollama import MODEL, running_ollama
from harness.servers import running_gateway

# As in the yardstick's replay of a chat, one turn in so many asks about the past.
QUESTION_EVERY = 8
COLD_RUNS = 2
# Room in the window for each further turn, in the model's tokens: twice what one takes.
TURN_ROOM = 300


def conversation(source, tokens, turns, run):
    """A request that asks about a history of `tokens`, then the requests of the next `turns` turns."""
    messages = [{**message, "content": f"({run}) {message['content']}"} for message in source["messages"]]
    sizes = list(accumulate(count(message["content"]) + PER_MESSAGE for message in messages))
    end = next(i for i in range(bisect_left(sizes, tokens), len(sizes)) if messages[i]["role"] == "user")
    questions = iter([probe for probe in source["probes"] if max(probe["evidence"]) < end][run::COLD_RUNS])
    history, rest, requests = messages[:end], iter(messages[end:]), []
    for turn in range(turns + 1):
        if turn % QUESTION_EVERY:
            said, reply = next(rest), next(rest)
        else:
            probe = next(questions)
            said, reply = user(probe["question"]), assistant(str(probe["answer"]))
        requests.append([*history, said])
        history = [*history, said, reply]
    return requests


def processor_time():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def first_token(client, messages):
    """Seconds on the clock, processor seconds of Ollama and Winnow together, and the tokens that Ollama was sent."""
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 1}
    busy, started = processor_time(), time.perf_counter()
    chunks = client.chat.completions.create(model=MODEL, messages=messages, **options)
    first = next(chunks)
    waited, busy = time.perf_counter() - started, processor_time() - busy
    return waited, busy, [first, *chunks][-1].usage.prompt_tokens


def timed(url, requests):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=7200, max_retries=0)
    return np.array([first_token(client, messages) for messages in requests])


def row(case, direct, through):
    """Where the direct call was made once, it is set against each of Winnow's."""
    paired, cells = (
        np.broadcast_to(direct, through.shape),
        [case, f"{direct[:, 2].mean():.0f} / {through[:, 2].mean():.0f}"],
    )
    for column in (0, 1):
        times = f"{direct[:, column].mean():.2f} / {through[:, column].mean():.2f}"
        gain = interval(paired[:, column], through[:, column])
        cells += [times, shown(gain, ".2f") if len(through) > 1 else f"{gain[0]:.2f}"]
    return f"| {' | '.join(cells)} |"


def measure(args, folder):
    source, window = read_suite(args.suites, "locomo", 1)[0], 2 * args.tokens + TURN_ROOM * args.turns
    opening, *following = conversation(source, args.tokens, args.turns, 0)
    others = [conversation(source, args.tokens, 0, run)[0] for run in range(1, COLD_RUNS)]
    # Without flash attention, Ollama reads a long prompt faster on a CPU, which favours the direct call.
    settings = {"OLLAMA_CONTEXT_LENGTH": window, "OLLAMA_FLASH_ATTENTION": 0}
    with running_ollama(folder / "ollama", window, args.threads, **settings) as ollama:
        config = {"models": {MODEL: {"base_url": f"{ollama}/v1", "context_window": window, "policy": args.policy}}}
        with running_gateway(folder / "winnow", config) as gateway:
            # Loads the model and the gateway's lexicon, and leaves nothing of use in Ollama's cache.
            warming = {"model": MODEL, "messages": source["messages"][-201:], "max_tokens": 1}
            url, small = f"{gateway.url}/v1/chat/completions", {"x-winnow-budget": "300"}
            httpx.post(url, json=warming, headers=small, timeout=600).raise_for_status()
            through = timed(gateway.url, [*others, opening, *following])
        # Ollama keeps one prompt, and the first of these displaces what Winnow sent.
        direct = timed(ollama, [[user("Hello.")], opening, *following])[1:]
    # Ollama drops the oldest messages of a prompt that does not fit, and says nothing.
    if direct[0, 2] < args.tokens or (np.diff(direct[:, 2]) <= 0).any():
        raise SystemExit("Ollama cut the conversation, so the direct call is no baseline.")
    return direct, through


def main(args):
    with TemporaryDirectory() as folder:
        direct, through = measure(args, Path(folder))
    asks = np.arange(1, args.turns + 1) % QUESTION_EVERY == 0
    print("Direct / through Winnow; speed-up with its 95% interval")
    print("| case | prompt tokens | seconds | speed-up | processor seconds | speed-up |\n" + "| --- " * 6 + "|")
    print(row("never seen", direct[:1], through[:COLD_RUNS]))
    # The last of the unseen copies is the one that the turns follow.
    print(row("the whole conversation", direct.sum(0, keepdims=True), through[COLD_RUNS - 1 :].sum(0, keepdims=True)))
    direct, through = direct[1:], through[COLD_RUNS:]
    print(row(f"next {args.turns} turns", direct, through))
    print(row(f"of which {sum(~asks)} chat on", direct[~asks], through[~asks]))
    print(row(f"of which {sum(asks)} ask about the past", direct[asks], through[asks]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_suites_option(parser)
    parser.add_argument("--tokens", type=int, default=16_000, help="the history's length, by Winnow's count")
    parser.add_argument("--turns", type=int, default=8, help=f"how many follow; at least {QUESTION_EVERY}")
    parser.add_argument("--policy", default="auto")
    parser.add_argument("--threads", type=int, help="Ollama's; by default it takes every core")
    main(parser.parse_args())
