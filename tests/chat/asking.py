import json

PRUNING = ["auto", "dycp", "acm", "recent"]


def body(messages, model="large", **fields):
    return json.dumps({"model": model, "messages": messages, **fields}).encode()


def tokens(response, which):
    return int(response.headers[f"x-winnow-tokens-{which}"])


def is_subsequence(part, whole):
    rest = iter(whole)
    return all(item in rest for item in part)
