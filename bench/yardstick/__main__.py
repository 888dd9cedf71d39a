"""Measures a gateway from outside, and prints one line of JSON. docs/benchmarks.md explains the figures.

winnow serve --config bench/yardstick/config.yaml &
python -m bench.yardstick recall locomo --suites FOLDER
"""

import argparse
import asyncio
import json

import aiohttp

from bench.suites import HALVES, add_suites_option, read_suite
from bench.yardstick.client import HABITS, Client
from bench.yardstick.measures import bill, latency, needs, recall
from bench.yardstick.provider import MODELS, running_provider
from bench.yardstick.sessions import session

MEASURES = {measure.__name__: measure for measure in (recall, needs, bill, session, latency)}


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m bench.yardstick", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("suite", help="NAME, for the file NAME.jsonl.gz in the folder of suites")
    add_suites_option(parser)
    parser.add_argument("--half", choices=HALVES, help="use only the suite's even lines (tune) or odd ones, from 0")
    parser.add_argument("--limit", type=int, help="use only the first N conversations")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="the gateway, on loopback")
    parser.add_argument("--model", default="flat", choices=MODELS)
    parser.add_argument("--policy", help="sent as x-winnow-policy")
    parser.add_argument("--client", default="plain", choices=HABITS, help="recall, bill: how requests are built")
    parser.add_argument("--share", type=float, help="recall: send this share of a request's tokens as x-winnow-budget")
    parser.add_argument("--every", type=int, default=1, help="recall: use every Nth probe")
    parser.add_argument("--budget", type=int, help="session: sent as x-winnow-budget")
    parser.add_argument("--turns", action="store_true", help="needs: send every earlier turn first")
    parser.add_argument("--messages", type=int, help="latency: use only the history's first N messages")
    parser.add_argument("--requests", type=int, default=100, help="latency: how many requests are timed")
    parser.add_argument("--stream", action="store_true", help="latency, needs: ask for streamed replies")
    return parser.parse_args()


async def main(options):
    conversations = read_suite(options.suites, options.suite, options.limit, options.half)
    async with running_provider() as provider, aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=300)) as http:
        client = Client(options, http, provider)
        figures = await MEASURES[options.measure](client, conversations)
    print(json.dumps({**figures, "faults": dict(client.faults)}))


if __name__ == "__main__":
    asyncio.run(main(parse_options()))
