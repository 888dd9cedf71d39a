"""Whether the invitation to ask derails a weak model. It needs `ollama` on the PATH: python -m bench.weak_model

A real Ollama answers simple questions at the end of an unrelated chat: given the whole chat, an abridged one with the
invitation, and an abridged one without it. None of the questions needs anything that is abridged.
"""

import argparse
import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

from harness.conversations import SYSTEM, history, user
from harness.ollama import MODEL, recorded, running_ollama
from harness.servers import running_gateway

QUESTIONS = {
    "What is the capital of France?": "paris",
    "What colour is a ripe banana?": "yellow",
    "Which planet do we live on?": "earth",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What language is spoken in Spain?": "spanish",
    "What is the largest ocean?": "pacific",
    "What is the capital of Japan?": "tokyo",
    "How many days are there in a week?": "seven|7",
}
TURNS = 14
BUDGET = 800
ROUTES = {
    "whole": {"policy": "off"},
    "invited": {"budget": BUDGET},
    "uninvited": {"budget": BUDGET, "policy": "silent.yaml"},
}
# Words of Winnow's note, which a reply has no reason to hold.
_ECHO = re.compile(r"recall|earlier_messages|abridged|tokens\]|left out|#\d", re.IGNORECASE)


def measure(gateway, bodies, route):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="ollama", max_retries=0)
    figures = {"route": route, "invited": 0, "right": 0, "asks": 0, "echoes": 0}
    for question, expected in QUESTIONS.items():
        bodies.clear()
        messages = [SYSTEM, *history(TURNS), user(question)]
        response = client.chat.completions.with_raw_response.create(
            model=route, messages=messages, max_tokens=24, temperature=0
        )
        answer = response.parse().choices[0].message.content
        print(f"{route:>10}  {question}  {answer!r}", flush=True)
        figures["invited"] += "<recall>" in json.dumps(bodies)
        figures["right"] += bool(re.search(rf"\b(?:{expected})\b", answer, re.IGNORECASE))
        figures["asks"] += gateway.audit_of(response).get("asks", 0)
        figures["echoes"] += bool(_ECHO.search(answer))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="keeps the model between runs")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    args = parser.parse_args()
    with (
        TemporaryDirectory() as home,
        running_ollama(args.folder or Path(home, "ollama"), threads=1, OLLAMA_CONTEXT_LENGTH=4096) as ollama,
        recorded(ollama) as (url, bodies),
    ):
        Path(home, "silent.yaml").write_text("algorithm: auto\nask: false\n")
        config = {"defaults": {"base_url": f"{url}/v1", "upstream_model": MODEL}, "models": ROUTES}
        with running_gateway(Path(home), config) as gateway:
            for route in args.routes:
                print(json.dumps(measure(gateway, bodies, route)), flush=True)


if __name__ == "__main__":
    main()
