"""Recall and bill on the yardstick, with Winnow's defaults.

python -m bench.quality recall     # four minutes
python -m bench.quality bill       # half an hour; --limit 20 takes the first 20 conversations of each suite
python -m bench.quality curve      # recall against tokens, drawn in docs/recall.png
"""

import tempfile
from functools import partial
from pathlib import Path

from bench import peers
from bench.peers import row, table

RECALL = [
    "locomo --share 0.1",
    "locomo",
    "locomo --client rag",
    "longmemeval",
    "preferences",
    "locomo --policy dycp",
]
BILL = [
    "locomo --model cached",
    "locomo --model half",
    "coding-agents --model cached",
    "support-agents --model small",
    *(
        f"{suite} --model small --policy {policy}"
        for suite in ("locomo", "support-agents")
        for policy in ("acm", "dycp")
    ),
    "locomo --model cached --policy dycp",
    *(f"longmemeval --model cached --client {client}" for client in ("plain", "rag", "clock", "window")),
]
SHARES = (0.02, 0.04, 0.07, 0.1, 0.15, 0.2)
COLOURS = {"auto": "#0b7a5b", "dycp": "#3a66b8", "recent": "#8a8a8a"}
PLOT = Path(__file__).parent.parent / "docs" / "recall.png"


def tabulate(run, measure, runs, figures, limit):
    table(f"`{measure}`", *figures, "faults")
    for options in runs:
        result = run(f"{measure} {options} --limit {limit}")
        row(f"`{options}`", *(result[name] for name in figures), result["faults"] or "none")


def curve(run):
    from matplotlib.figure import Figure

    axes = Figure((6.4, 3.8), layout="tight").subplots()
    for policy, colour in COLOURS.items():
        points = [run(f"recall locomo --policy {policy} --share {share}") for share in SHARES]
        print(policy, [(point["forwarded"], point["recall"], point["faults"]) for point in points], flush=True)
        axes.plot([p["forwarded"] for p in points], [p["recall"] for p in points], "o-", color=colour, label=policy)
    axes.set(xlabel="share of the tokens forwarded", ylabel="evidence recalled", ylim=(0, 1), xlim=(0, 0.21))
    axes.set_title("LoCoMo: 786 questions on five conversations", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="center right")
    axes.figure.savefig(PLOT, dpi=130)


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("measure", choices=["recall", "bill", "curve"])
    parser.add_argument("--limit", type=int, default=1000, help="use only the first N conversations of each suite")
    parser.add_argument("--only", default="", help="use only the runs whose options contain this")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, peers.gateway(args.shared, home) as gateway:
        run = partial(peers.yardstick, args.shared, gateway)
        if args.measure == "curve":
            curve(run)
        elif args.measure == "recall":
            tabulate(
                run, "recall", [r for r in RECALL if args.only in r], ("probes", "recall", "forwarded"), args.limit
            )
        else:
            figures = ("requests", "bill", "worst_bill", "forwarded", "recall")
            tabulate(run, "bill", [r for r in BILL if args.only in r], figures, args.limit)


if __name__ == "__main__":
    main()
