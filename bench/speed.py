"""The yardstick's `latency` against the floor, the LiteLLM proxy and Winnow, in one run on an idle machine.

    python -m bench.speed --litellm PATH/bin/litellm

The LiteLLM proxy needs an environment of its own, with `litellm[proxy]==1.108.22`. It takes about eight minutes.
"""

import statistics
import tempfile
from contextlib import ExitStack

from bench import peers
from bench.peers import row, table

SIZES = {"short": "locomo --messages 4", "22k": "locomo", "108k": "longmemeval --limit 20"}
VARIANTS = {
    "": "",
    ", streamed": "--stream",
    ", cached": "--model cached",
    ", cached, streamed": "--model cached --stream",
}


def measure(args, peer, options, rounds):
    """The median of each figure over several runs."""
    runs = [peers.yardstick(args.shared, peer, f"latency {options}") for _ in range(rounds)]
    if faults := [run["faults"] for run in runs if run["faults"]]:
        raise SystemExit(f"{options}: {faults}")
    figures = [
        (run["added_warm"]["p50_ms"], run["added_warm"]["p95_ms"], run["added_cold"]["p50_ms"], run["requests_per_s"])
        for run in runs
    ]
    return list(map(statistics.median, zip(*figures, strict=True)))


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--litellm", help="the LiteLLM proxy's program; without it, only the floor is compared")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case for the floor and Winnow")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    args = parser.parse_args()
    with ExitStack() as stack:
        floor = stack.enter_context(peers.floor(args.shared))
        winnow = stack.enter_context(peers.gateway(args.shared, stack.enter_context(tempfile.TemporaryDirectory())))
        other = stack.enter_context(peers.litellm(args.shared, args.litellm)) if args.litellm else None
        peers.yardstick(args.shared, winnow, "latency locomo --requests 10")
        table("case", "floor p50", "p50", "p95", "unseen p50", "requests/s", "LiteLLM p50", "LiteLLM requests/s")
        for size in args.sizes:
            for variant, flags in list(VARIANTS.items())[: 1 if size == "short" else None]:
                options = f"{SIZES[size]} {flags}"
                least, _, unseen, _ = measure(args, floor, options, args.rounds)
                p50, p95, cold, rate = measure(args, winnow, options, args.rounds)
                added = [f"{ms:.2f} ({ms / base:.1f}×)" for ms, base in ((p50, least), (p95, least), (cold, unseen))]
                theirs = measure(args, other, options, 1) if other else None
                rates = (f"{rate:.0f} ({rate / theirs[3]:.1f}×)", theirs[0], theirs[3]) if theirs else (rate, "", "")
                row(size + variant, least, *added, *rates)
        print(f"\nResident MB: Winnow {winnow.megabytes():.0f}", f"LiteLLM {other.megabytes():.0f}" if other else "")


if __name__ == "__main__":
    main()
