"""Fits the weights in gateway/search/ranker.py, and measures what each signal adds.

    python -m bench.fit_weights [--ablate]

The weights are fitted on the tuning half of each suite. Recall is cross-validated: each conversation is ranked
by weights fitted on the other half of its suite.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.suites import add_suites_option, read_suite
from gateway.conversation import Message
from gateway.search.analysis import Analyser
from gateway.search.index import Index
from gateway.search.ranker import signals
from gateway.state.memory import NoStore

# The weight of a suite's probe in the fit, and the shares of a conversation at which its recall is shown.
SUITES = {"locomo": (1, (0.09, 0.17)), "longmemeval": (2, (0.01, 0.04)), "preferences": (1, (0.01, 0.04))}
GROUPS = {
    "BM25": ["bm25"],
    "message embeddings": ["dense_gap", "topical"],
    "neighbours": ["around", "around_gap", "section_gap", "answers_match"],
    "first clause": ["lead", "rare_lead"],
    "author": ["person", "person_match"],
    "novelty": ["novelty"],
    "question mark": ["question"],
}
PENALTY = 3.0


@dataclass
class Probe:
    suite: str
    fold: int
    signals: np.ndarray
    sizes: np.ndarray
    needed: np.ndarray


def load(suites, analyser):
    probes = []
    for suite in SUITES:
        for number, conversation in enumerate(read_suite(suites, suite)):
            messages = [Message.of(m["role"], m["content"]) for m in conversation["messages"]]
            index = Index(analyser.lexicon, analyser.analyse(messages))
            for probe in conversation["probes"]:
                values = signals(index, index.match(analyser.describe([probe["question"]])[0]))
                needed = np.isin(np.arange(len(index)), probe["evidence"])
                matrix = np.array(list(values.values()), np.float32).T
                probes.append(Probe(suite, number % 2, matrix, index.sizes, needed))
    return list(values), probes


def fit(probes, columns):
    """Logistic regression by damped Newton steps. The first column is the bias."""
    x = np.concatenate([probe.signals[:, columns] for probe in probes])
    y = np.concatenate([probe.needed for probe in probes])
    emphasis = np.concatenate([SUITES[p.suite][0] * np.where(p.needed, p.needed.sum() ** -0.7, 1) for p in probes])
    emphasis, weights = emphasis.astype(np.float32), np.zeros(len(columns), np.float32)
    weights[0], penalty = -6, np.diag([0] + [PENALTY] * (len(columns) - 1))
    for damping in [0.25] * 4 + [1] * 10:
        p = 1 / (1 + np.exp(-x @ weights))
        curvature = (x * (emphasis * p * (1 - p))[:, None]).T @ x + penalty
        step = np.linalg.solve(curvature, x.T @ (emphasis * (p - y)) + penalty @ weights)
        weights -= step * min(damping, 1 / np.abs(step[1:]).max())
    return weights


def recall(probes, columns, per_token=1):
    folds = [fit([probe for probe in probes if probe.fold != fold], columns) for fold in (0, 1)]
    found = {}
    for probe in probes:
        odds = probe.signals[:, columns] @ folds[probe.fold]
        order = np.argsort(np.logaddexp(0, -odds) + per_token * np.log(probe.sizes))
        for share in SUITES[probe.suite][1]:
            taken = order[np.cumsum(probe.sizes[order] + 2) <= share * probe.sizes.sum()]
            found.setdefault(f"{probe.suite} {share}", []).append(probe.needed[taken].sum() / probe.needed.sum())
    return {name: round(float(np.mean(values)), 3) for name, values in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_suites_option(parser)
    parser.add_argument("--ablate", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names, probes = load(args.suites, Analyser(NoStore(), Path(folder)))
    columns = list(range(len(names)))
    tuning = [probe for probe in probes if probe.fold == 0]
    print({name: round(float(weight), 2) for name, weight in zip(names, fit(tuning, columns), strict=True)})
    print("all signals", recall(probes, columns))
    if args.ablate:
        print("not ranked per token", recall(probes, columns, per_token=0))
        for group, without in GROUPS.items():
            print(f"without {group}", recall(probes, [c for c in columns if names[c] not in without]))


if __name__ == "__main__":
    main()
