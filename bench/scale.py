"""Restarts, a million tokens, open streams, start-up and memory, on an idle machine.

python -m bench.scale --litellm PATH/bin/litellm
"""

import asyncio
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from bench import peers
from bench.peers import row, table
from bench.suites import read_suite
from bench.traffic import CHUNKS, HEADERS, PACE, encoded, traffic, turns, unseen
from bench.yardstick import DIRECT
from harness.conversations import chat
from harness.servers import winnow

STREAMS = 200
CONVERSATIONS = 10_000
HELLO = [{"role": "user", "content": "Hello."}]


def asking(history, question="Which of these did I mention first?"):
    return encoded(next(turns(history, [question])))


async def warmed(client, peer):
    await client.seconds(peer.url, encoded(unseen(chat(200))))
    await asyncio.sleep(0.5)


async def restart(client, home, suite):
    bodies = [asking(unseen(conversation["messages"])) for conversation in suite[:9]]
    times = []
    for _ in range(2):
        with peers.gateway(home) as peer:
            await warmed(client, peer)
            times.append(await client.added_ms(peer.url, bodies))
    row("108k tokens, after a restart against unseen", f"{times[1]:.0f} ms", f"{times[0]:.0f} ms", times[1] / times[0])


async def million(client, home, suite):
    figures = []
    for parts in (1, 10):
        history = unseen([message for conversation in suite[:parts] for message in conversation["messages"]])
        bodies = [encoded(each) for each in turns(history, [each["probes"][0]["question"] for each in suite[:11]])]
        with peers.gateway(home) as peer:
            await warmed(client, peer)
            before = peer.megabytes()
            first = await client.added_ms(peer.url, bodies[:1])
            await asyncio.sleep(1)
            figures.append((first, await client.added_ms(peer.url, bodies[1:]), peer.megabytes() - before))
    for name, unit, small, large in zip(("unseen", "next turn", "memory"), ("ms", "ms", "MB"), *figures, strict=True):
        row(f"1.08M tokens against 108k, {name}", f"{large:.0f} {unit}", f"{small:.1f} {unit}", large / small)


async def chunk_delay(client, url):
    delays = []

    async def listen(number):
        await asyncio.sleep(number / STREAMS * 10 * PACE)
        body = encoded(HELLO, stream=True)
        async with client.http.post(f"{url}/chat/completions", data=body, headers=HEADERS) as response:
            delays.extend(
                [time.perf_counter() - float(line.split(b"@")[1]) async for line in response.content if b"@" in line]
            )

    await asyncio.gather(*map(listen, range(STREAMS)))
    if len(delays) != STREAMS * CHUNKS:
        raise SystemExit(f"{url} relayed {len(delays)} of {STREAMS * CHUNKS} chunks")
    return statistics.quantiles(delays, n=20)[-1] * 1000


async def against_litellm(client, args, home):
    starts = []
    delays = []
    for start in (lambda: peers.gateway(home), lambda: peers.litellm(args.litellm)):
        times = []
        for attempt in range(3):
            with start() as peer:
                await client.seconds(peer.url, encoded(HELLO))
                times.append(time.perf_counter() - peer.started)
                if attempt == 2:
                    await asyncio.sleep(1)
                    delays.append(await chunk_delay(client, peer.url))
        starts.append(statistics.median(times))
    row("start to first answer, against LiteLLM", *(f"{each:.2f} s" for each in starts), starts[0] / starts[1])
    direct = f"{await chunk_delay(client, DIRECT):.1f} ms direct"
    row(f"p95 chunk delay, against LiteLLM ({direct})", *(f"{each:.1f} ms" for each in delays), delays[0] / delays[1])


async def memory(client, home, suite):
    sizes = []
    with peers.gateway(home) as peer:
        for number in range(CONVERSATIONS):
            history = suite[number % len(suite)]["messages"][number % 100 * 2 :][:50]
            await client.seconds(peer.url, encoded(next(turns(unseen(history), ["What did I ask?"])), "cached"))
            if number + 1 in (CONVERSATIONS // 2, CONVERSATIONS):
                sizes.append(peer.megabytes())
    row(
        "memory after 10,000 conversations of 11k tokens, against 5,000",
        *(f"{mb:.0f} MB" for mb in sizes[::-1]),
        sizes[1] / sizes[0],
    )


def help_seconds():
    started = time.perf_counter()
    subprocess.run(winnow("--help"), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


async def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--litellm", help="the LiteLLM proxy's program")
    parser.add_argument("--quick", action="store_true", help="leave out the 10,000 conversations")
    args = parser.parse_args()
    suite = read_suite(args.suites, "longmemeval", 20)
    table("case", "figure", "against", "ratio")
    with tempfile.TemporaryDirectory() as home:
        async with traffic() as client:
            await restart(client, Path(home), suite)
            await million(client, Path(home), suite)
            if args.litellm:
                await against_litellm(client, args, Path(home))
            if not args.quick:
                await memory(client, Path(home), suite)
    row("`winnow --help`", f"{statistics.median(help_seconds() for _ in range(9)):.2f} s", "", "")


if __name__ == "__main__":
    asyncio.run(main())
