"""What pruning does to answers: F1 and ROUGE-L of a real reader behind the gateway. docs/answers.md has the method.

python -m bench.answers locomo --half report
python -m bench.answers quac
python -m bench.answers locomo --base-url https://api.openai.com/v1 --model gpt-4.1 --api-key-env OPENAI_API_KEY
"""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench.scores import f1, interval, rouge_l, shown
from bench.suites import HALVES, add_suites_option, read_suite
from gateway import jsonio
from gateway.apis import CHAT
from gateway.cli.background import running_gateway
from gateway.config.policy import built_in, load_policy
from gateway.config.routes import Route
from gateway.replay.transcripts import SavedRequest
from gateway.search.tokens import PER_MESSAGE, count
from gateway.verify.client import connect, private_setup
from harness.conversations import assistant, user
from harness.servers import serving

INSTRUCTION = {"role": "system", "content": "Answer the last question from the conversation, in a few words."}
# By Winnow's count. On 400 of LoCoMo's questions, no prompt then passed flan-t5's 512 tokens.
READER_BUDGET = 480
# In QuAC, what the history and the question may take beside the passage: about four turns.
HISTORY_BUDGET = 150
# A longer passage would leave the reader's window too little for any history.
LONGEST_PASSAGE = 450
UNANSWERABLE = "CANNOTANSWER"
ARMS = {
    "locomo": ["none", "recent", "dycp", "dycp-paper", "auto", "evidence", "full"],
    "quac": ["last", "full", "recent", "acm", "acm-paper", "auto"],
}
# The arm that others are compared with, where the command names none.
BASELINE = {"locomo": "auto", "quac": "last"}


@dataclass(frozen=True)
class Probe:
    system: dict
    history: list
    question: str
    answers: list
    budget: int | None
    group: str
    """Probes of one group are not independent."""
    evidence: tuple = ()

    def request(self, arm):
        """The messages, and the policy if the arm is not one of the client's own choices."""
        chosen = {"none": [], "last": self.history[-2:], "evidence": list(self.evidence), "full": self.history}
        policy = None if arm in chosen else arm
        return [self.system, *chosen.get(arm, self.history), user(self.question)], policy


def locomo(conversations, budget):
    """Every question, asked at the end of its conversation, in a fixed random order."""
    probes = []
    for conversation in conversations:
        history = conversation["messages"]
        for probe in conversation["probes"]:
            evidence = tuple(history[index] for index in sorted(probe["evidence"]))
            group = str(len(probes))
            probes.append(
                Probe(INSTRUCTION, history, probe["question"], [str(probe["answer"])], budget, group, evidence)
            )
    random.Random(0).shuffle(probes)
    return probes


def quac(dialogues, budget):
    """The answerable questions whose history has outgrown `budget`. Until then, every policy forwards it whole."""
    probes = []
    for dialogue in random.Random(0).sample(dialogues, len(dialogues)):
        # The data set appends the word to each passage for models that answer with a span. T5 would copy it.
        passage = dialogue["passage"].removesuffix(UNANSWERABLE).strip()
        if count(passage) > LONGEST_PASSAGE:
            continue
        system = {"role": "system", "content": passage}
        limit = count(passage) + PER_MESSAGE + budget
        history = []
        for probe in dialogue["probes"]:
            question = probe["question"]
            answers = probe["answers"]
            size = sum(count(message["content"]) + PER_MESSAGE for message in [*history, user(question)])
            if size > budget and answers != [UNANSWERABLE]:
                probes.append(Probe(system, history, question, answers, limit, dialogue["id"]))
            history = [
                *history,
                user(question),
                assistant(answers[0].replace(UNANSWERABLE, "The passage does not say.")),
            ]
    return probes


def ask(client, arm, probe):
    """F1, ROUGE-L, and the prompt's tokens as the reader counts them."""
    messages, policy = probe.request(arm)
    request = SavedRequest(probe.group, CHAT.name, "reader", {}, list(map(jsonio.dumps, messages)))
    answer = client.answer(request, policy, probe.budget if policy else None)
    scores = [max(measure(answer.text, reference) for reference in probe.answers) for measure in (f1, rouge_l)]
    return *scores, answer.record.prompt_tokens or np.nan


def table(results, groups, baseline):
    columns = ["arm", "F1", "ROUGE-L", f"F1 less `{baseline}`'s", "share of `evidence`'s F1", "prompt tokens"]
    rows = [columns, ["---"] * len(columns)]
    estimate = partial(interval, groups=groups)
    for arm, (own, rouge, tokens) in results.items():
        gain = shown(estimate(own - results[baseline][0]), "+.1f") if arm != baseline and baseline in results else ""
        share = shown(estimate(own, results["evidence"][0]), ".0%") if "evidence" in results.keys() - {arm} else ""
        rows.append([f"`{arm}`", shown(estimate(own)), shown(estimate(rouge)), gain, share, f"{tokens.mean():.0f}"])
    filled = [column for column in zip(*rows, strict=True) if any(column[2:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*filled, strict=True))


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=ARMS)
    add_suites_option(parser)
    parser.add_argument("--half", choices=HALVES, help="use only this half of the suite")
    parser.add_argument("--sample", type=int, default=120, help="how many questions")
    parser.add_argument("--arms", nargs="+", help="none, last, evidence, full, or the name of a built-in policy")
    parser.add_argument("--against", help="the arm that the others are compared with")
    parser.add_argument("--budget", type=int, help="tokens for the prompt (locomo), or beside the passage (quac)")
    parser.add_argument("--base-url", help="an OpenAI-compatible server, in place of flan-t5-base")
    parser.add_argument("--model", help="the model's name at that server")
    parser.add_argument("--api-key-env", help="the variable that holds its key")
    parser.add_argument("--concurrency", type=int, default=12)
    args = parser.parse_args()
    if bool(args.base_url) != bool(args.model):
        parser.error("--base-url and --model go together")
    return args


def main(args):
    arms = args.arms or ARMS[args.suite]
    suite = read_suite(args.suites, args.suite, half=args.half)
    if args.suite == "quac":
        probes = quac(suite, args.budget or HISTORY_BUDGET)[: args.sample]
    else:
        probes = locomo(suite, args.budget or (None if args.base_url else READER_BUDGET))[: args.sample]
        # Attention over 30,000 tokens is more than the small reader's memory or training allows.
        arms = [arm for arm in arms if arm != "full" or args.base_url]
    with ExitStack() as stack:
        route = {"base_url": args.base_url, "upstream_model": args.model, "api_key_env": args.api_key_env}
        if not args.base_url:
            from bench.reader import Reader, reader_app

            route = {"base_url": f"{stack.enter_context(serving(reader_app(Reader())))}/v1"}
        # A price without `cache_read` means no prompt cache: the answers are judged here, not the bill.
        reader = Route(**route, price={"input": 1}, timeout=3600)
        policies = [load_policy(arm, Path()) for arm in arms if arm in built_in()]
        setup = stack.enter_context(private_setup({"reader": reader}, policies))
        client = stack.enter_context(connect(setup, running_gateway))
        results = {}
        for arm in arms:
            with ThreadPoolExecutor(args.concurrency) as pool:
                results[arm] = np.array(list(pool.map(partial(ask, client, arm), probes))).T
            print(f"{arm}: F1 {results[arm][0].mean():.1f}", file=sys.stderr, flush=True)
    print(f"{args.suite}, {len(probes)} questions, with 95% intervals")
    print(table(results, [probe.group for probe in probes], args.against or BASELINE[args.suite]))


if __name__ == "__main__":
    main(arguments())
