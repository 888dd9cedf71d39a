"""Calling a gateway, well and badly."""

import json
import socket
from contextlib import contextmanager

import httpx

from harness.conversations import user

HELLO = [user("Hello.")]
# Making a client loads the system's certificates, which takes longer than a request.
CLIENT = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def ask(gateway, messages=HELLO, model="model", headers=None, **fields):
    body = {"model": model, "messages": messages, **fields}
    return CLIENT.post(f"{gateway.url}/v1/chat/completions", json=body, headers=headers)


def post(gateway, body, path="chat/completions", headers=None):
    return CLIENT.post(f"{gateway.url}/v1/{path}", content=body, headers=headers)


@contextmanager
def streamed(gateway, model="model"):
    body = {"model": model, "messages": HELLO, "stream": True}
    with CLIENT.stream("POST", f"{gateway.url}/v1/chat/completions", json=body) as response:
        yield response


def code(response):
    return response.status_code, response.json()["error"]["code"]


def saved(response):
    assert response.status_code == 200, response.text
    return int(response.headers["x-winnow-tokens-saved"])


def raw_call(gateway, missing=0, headers=None, **fields):
    """A socket on which a request has been sent, but for its last `missing` bytes."""
    body = json.dumps({"model": "model", "messages": HELLO, **fields}).encode()
    own = {"host": "localhost", "content-length": len(body), **(headers or {})}
    lines = ["POST /v1/chat/completions HTTP/1.1", *(f"{name}: {value}" for name, value in own.items()), "", ""]
    head = "\r\n".join(lines).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port), timeout=60)
    connection.sendall(head + body[: len(body) - missing])
    return connection
