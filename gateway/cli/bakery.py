"""The conversation of `winnow demo`: a baker's first months, with one old message that her last question needs."""

import random
from dataclasses import dataclass
from pathlib import Path

import yaml

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")


@dataclass(frozen=True)
class Story:
    messages: list[dict[str, str]]
    answer: int
    """The index of the only message that answers the last one."""


def bakery() -> Story:
    script, dice = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()), random.Random(0)
    texts = []
    for week, exchange in enumerate(script["exchanges"], 1):
        texts += exchange
        for day in _DAYS:
            texts += _till_report(f"{day} of week {week}", script["products"], dice)
    texts.append(script["question"])
    spoken = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]
    messages = [{"role": "system", "content": script["system"]}, *spoken]
    return Story(messages, next(i for i, message in enumerate(messages) if script["answer"] in message["content"]))


def _till_report(day: str, products: list[str], dice: random.Random) -> list[str]:
    sold = {product: dice.randint(15, 70) for product in products}
    left = {product: dice.randint(0, 12) for product in products}
    lines = [f"{name}: baked {sold[name] + left[name]}, sold {sold[name]}, left over {left[name]}" for name in products]
    best, worst = max(sold, key=sold.__getitem__), max(left, key=left.__getitem__)
    return [
        "\n".join([f"Here is the till report for {day}.", *lines]),
        f"On {day} you sold {sum(sold.values())} items and had {sum(left.values())} left over. The {best} did best, "
        f"with {sold[best]} sold. The {worst} had the most waste, so bake {left[worst] // 2} fewer of it next time.",
    ]
