"""What reaches the model and what it costs, on the yardstick, with Winnow's defaults.

python -m bench.quality targets --half report            # every row; it fails if a target is missed
python -m bench.quality targets --rows 1 4 --limit 5     # some rows, on the first five conversations
python -m bench.quality list                             # the rows and their numbers
python -m bench.quality papers                           # the policies `dycp` and `acm` on some of those runs
python -m bench.quality budgets --half report            # agents: the bill and what is in view, by `budget`
python -m bench.quality curve                            # chats: recall against tokens, drawn in docs/recall.png
"""

import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from bench import peers
from bench.peers import row, table
from bench.suites import HALVES, read_suite
from gateway.search.lexicon import load_lexicon

WORST_BILL = 1.05
SHOWN = ("first_pass", "reached", "recall", "edits_in_view", "names_in_view", "forwarded", "bill", "worst_bill")
SHARES = (0.02, 0.04, 0.07, 0.1, 0.15, 0.2)
BUDGETS = (128_000, 96_000, 64_000, 48_000)
COLOURS = {"auto": "#0b7a5b", "dycp": "#3a66b8", "recent": "#8a8a8a"}
PLOT = Path(__file__).parent.parent / "docs" / "recall.png"


@dataclass(frozen=True)
class Target:
    run: str
    at_least: dict = field(default_factory=dict)
    at_most: dict = field(default_factory=dict)

    @property
    def ceilings(self):
        turn_by_turn = self.run.startswith(("bill", "session")) or "--turns" in self.run
        return {**self.at_most, "worst_bill": WORST_BILL} if turn_by_turn else self.at_most

    def __str__(self):
        floors = [f"{name} ≥ {bound}" for name, bound in self.at_least.items()]
        return ", ".join([*floors, *(f"{name} ≤ {bound}" for name, bound in self.ceilings.items())])

    def misses(self, figures):
        low = [name for name, bound in self.at_least.items() if (figures[name] or 0) < bound]
        high = [name for name, bound in self.ceilings.items() if figures[name] > bound]
        return [*low, *high, *(f"{fault} ({times})" for fault, times in figures["faults"].items())]


TARGETS = [
    Target("needs situations", {"first_pass": 0.92}, {"forwarded": 0.50}),
    Target("needs situations --turns --model cached", {"first_pass": 0.96}),
    Target("needs situations --turns --model half", {"first_pass": 0.92}, {"bill": 0.75}),
    Target("session sessions --model expiring", {"edits_in_view": 0.97, "names_in_view": 0.99}, {"bill": 0.80}),
    Target("recall longmemeval", {"recall": 0.99}, {"forwarded": 0.26}),
    Target("recall longmemeval --client editor", {"recall": 0.99}, {"forwarded": 0.26}),
    Target("recall locomo", {"recall": 0.96}, {"forwarded": 0.28}),
    Target("recall locomo --client rag", {"recall": 0.96}),
    Target("recall locomo --share 0.1", {"recall": 0.91}),
    Target("recall preferences", {"recall": 0.99}),
    Target("bill longmemeval --model cached", {"recall": 0.99}, {"bill": 0.50}),
    Target("bill longmemeval --model cached --limit 20 --client rag", at_most={"bill": 0.75}),
    Target("bill longmemeval --model cached --limit 20 --client clock", at_most={"bill": 0.35}),
    Target("bill longmemeval --model cached --limit 20 --client window", at_most={"bill": 0.40}),
    Target("bill locomo --model cached", {"recall": 0.96}, {"bill": 0.85}),
    Target("bill locomo --model half", {"recall": 0.96}, {"bill": 0.40}),
    Target("bill support-agents --model small", {"recall": 0.99}),
]
PAPERS = [
    "recall locomo --policy dycp",
    "bill locomo --model cached --policy dycp",
    "bill locomo --model small --policy dycp",
    "bill locomo --model small --policy acm",
    "bill support-agents --model small --policy dycp",
    "bill support-agents --model small --policy acm",
]


def shown(figures):
    return ", ".join(f"{name} {figures[name]}" for name in SHOWN if figures.get(name) is not None)


def targets(run, options):
    table("row", "run", "figures", "target", "missed")
    missed = False
    for number in options.rows:
        target = TARGETS[number - 1]
        figures = run(target.run)
        misses = target.misses(figures)
        row(number, f"`{target.run}`", shown(figures), target, ", ".join(misses))
        missed = missed or bool(misses)
    return missed


def papers(run, options):
    table("run", "figures", "faults")
    for arguments in PAPERS:
        figures = run(arguments)
        row(f"`{arguments}`", shown(figures), figures["faults"] or "")


def budgets(run, options):
    columns = ("bill", "worst_bill", "forwarded", "edits_in_view", "names_in_view", "rereads")
    table("`budget`", *columns, "faults")
    for budget in (None, *options.budgets):
        figures = run("session sessions --model expiring" + (f" --budget {budget}" if budget else ""))
        row(f"{budget:,}" if budget else "none", *(figures[name] for name in columns), figures["faults"] or "")


def curve(run, options):
    from matplotlib.figure import Figure

    axes = Figure((6.4, 3.8), layout="tight").subplots()
    table("policy", "share allowed", "forwarded", "recall", "faults")
    for policy, colour in COLOURS.items():
        points = [run(f"recall locomo --policy {policy} --share {share}") for share in SHARES]
        for share, point in zip(SHARES, points, strict=True):
            row(policy, share, point["forwarded"], point["recall"], point["faults"] or "")
        forwarded = [point["forwarded"] for point in points]
        axes.plot(forwarded, [point["recall"] for point in points], "o-", color=colour, label=policy)
    conversations = read_suite(options.suites, "locomo", options.limit, options.half)
    axes.set(xlabel="share of the tokens forwarded", ylabel="evidence recalled", ylim=(0, 1), xlim=(0, 0.21))
    axes.set_title(f"LoCoMo: {points[0]['probes']} questions on {len(conversations)} conversations", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="center right")
    axes.figure.savefig(options.plot, dpi=130)


def main():
    measures = {measure.__name__: measure for measure in (targets, papers, budgets, curve)}
    numbers = range(1, len(TARGETS) + 1)
    parser = peers.parser(__doc__)
    parser.add_argument("measure", choices=[*measures, "list"])
    parser.add_argument("--half", choices=HALVES, help="use only this half of each suite")
    parser.add_argument("--limit", type=int, help="use only the first N conversations of each suite")
    parser.add_argument("--rows", type=int, nargs="+", choices=numbers, default=numbers, metavar="N", help="of targets")
    parser.add_argument("--budgets", type=int, nargs="+", default=BUDGETS, metavar="TOKENS", help="of budgets")
    parser.add_argument("--plot", type=Path, default=PLOT, help="where curve draws")
    options = parser.parse_args()
    if options.measure == "list":
        table("row", "run", "target")
        for number, target in enumerate(TARGETS, 1):
            row(number, f"`{target.run}`", target)
        return
    sample = "".join(f" --{name} {getattr(options, name)}" for name in ("half", "limit") if getattr(options, name))
    with tempfile.TemporaryDirectory() as home:

        def run(arguments):
            """Each run has a gateway that has seen none of its conversations, and whose term table is ready."""
            fresh = Path(tempfile.mkdtemp(dir=home))
            shutil.copytree(Path(home) / "lexicon", fresh / "cache")
            with peers.gateway(fresh) as gateway:
                figures = peers.yardstick(options.suites, gateway, arguments + sample)
            shutil.rmtree(fresh)
            return figures

        load_lexicon(Path(home) / "lexicon")
        sys.exit(measures[options.measure](run, options))


if __name__ == "__main__":
    main()
