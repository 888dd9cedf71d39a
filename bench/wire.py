"""What reading and writing a request costs in each API: python -m bench.wire

Times are the least CPU time of many runs, in milliseconds.
"""

import time

from gateway import jsonio
from gateway.conversation import Edit, Rewrite
from harness.conversations import agent_run, chat
from harness.formats import APIS, TOOL, as_api, encoded

CASES = {
    "3 messages": chat(1)[:3],
    "chat, 500 messages": chat(249),
    "agent, 500 messages": agent_run(249),
    "agent, 5,000 messages": agent_run(2499),
}
KEPT = 40


def least(action, *arguments, runs=100):
    times = []
    for _ in range(runs):
        start = time.thread_time()
        action(*arguments)
        times.append(time.thread_time() - start)
    return min(times) * 1000


def split(body):
    """The floor: finding where each message starts and ends."""
    fields = jsonio.split_object(body)
    jsonio.split_array(fields.get("messages") or fields["input"])


def main():
    print("| history | API | kB | splitting alone | read, known | read, unseen | write |\n" + "|---" * 7 + "|")
    for case, messages in CASES.items():
        for name, wire in APIS.items():
            body = encoded(as_api(name, messages, [TOOL]))
            unseen = min(least(type(wire)().parse, body, runs=1) for _ in range(5))
            request = wire.parse(body)
            kept = sorted({0, 1, *range(len(request.messages))[-KEPT:]})
            rewrite = Rewrite(kept, {1: Edit(after="A note. " * 200)}, [0, kept[-1]])
            write = least(wire.render, request, rewrite, request.model, False)
            times = " | ".join(f"{each:.2f}" for each in (least(split, body), least(wire.parse, body), unseen, write))
            print(f"| {case} | {name} | {len(body) / 1000:.0f} | {times} |")


if __name__ == "__main__":
    main()
