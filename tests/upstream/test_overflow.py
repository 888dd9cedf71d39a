import json

import pytest

from gateway.models.catalog import Overflow, read_overflow


def body(message, **fields):
    return json.dumps({"error": {"message": message, **fields}}).encode()


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            body("This model's maximum context length is 8192 tokens. However, your messages resulted in 9001 tokens."),
            Overflow(window=8192, prompt=9001),
        ),
        (
            body(
                "This model's maximum context length is 4,096 tokens. However, you requested 5500 tokens "
                "(5000 in the messages, 500 in the completion)."
            ),
            Overflow(window=4096, prompt=5000),
        ),
        (
            body("Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 280000 tokens."),
            Overflow(max_input=272000, prompt=280000),
        ),
        (body("Your input exceeds the context window of this model."), Overflow()),
        (body("Too long.", code="context_length_exceeded"), Overflow()),
        (body("prompt is too long: 210000 tokens > 200000 maximum"), Overflow(max_input=200000, prompt=210000)),
        (rb'{"message":"prompt is too long: 3000 tokens \u003e 2000 maximum"}', Overflow(max_input=2000, prompt=3000)),
        (
            body("input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000"),
            Overflow(window=200000, prompt=198000),
        ),
        (body("Input is too long for requested model."), Overflow()),
        (
            body("The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."),
            Overflow(max_input=1048576, prompt=1200000),
        ),
        (
            body("Prompt contains 40000 tokens, too large for model with 32768 maximum context length"),
            Overflow(window=32768, prompt=40000),
        ),
        (
            body("Try again.", type="exceed_context_size_error", n_prompt_tokens=5000, n_ctx=4096),
            Overflow(window=4096, prompt=5000),
        ),
        (body("the input length exceeds the context length"), Overflow()),
        (
            body("You passed 5000 input tokens. However, the model's context length is only 4096 tokens."),
            Overflow(window=4096, prompt=5000),
        ),
        (body("The number of tokens to keep from the initial prompt is greater than the context length"), Overflow()),
        (body("Please reduce the length of the messages or completion."), Overflow()),
        (
            body("The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
            Overflow(window=8192, prompt=9000),
        ),
        (
            body("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000 `inputs` tokens"),
            Overflow(window=4096, prompt=5000),
        ),
        (body("prompt token count of 70000 exceeds the limit of 64000"), Overflow(max_input=64000, prompt=70000)),
        (body("Your request exceeded model token limit: 131072"), Overflow(max_input=131072)),
        (body("Range of input length should be [1, 30720]"), Overflow(max_input=30720)),
        (body("This conversation is too long for the selected model."), Overflow()),
        (body("Context window overflow."), Overflow()),
    ],
)
def test_each_providers_overflow_is_recognised_with_its_numbers(reply, expected):
    assert read_overflow(400, reply) == expected
    assert read_overflow(500, reply.upper()) == expected


@pytest.mark.parametrize(
    ("status", "reply"),
    [
        (429, body("Too many input tokens, please wait.")),
        (400, body("Invalid value for 'temperature'.")),
        (413, body("Too many input tokens per minute (TPM): Limit 6000. Please reduce your message size.")),
        (400, body("max_tokens is too large: 50000. This model supports at most 16384 completion tokens.")),
        (400, body("max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens")),
        (400, body("max_tokens exceeds the output token limit of 8192")),
        (400, body("Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.")),
        (400, body("messages.0.content.1.image.source.base64: image exceeds 5 MB maximum")),
        (500, body("context deadline exceeded")),
        (400, body("[{'msg': 'Field required', 'input': {'content': 'maximum context length is 300 tokens'}}]")),
        (502, b"\xff\xfe<html>"),
    ],
)
def test_other_errors_are_not_overflows(status, reply):
    assert read_overflow(status, reply) is None
