"""A small real reader, flan-t5-base, behind an OpenAI-compatible endpoint. Its answers are kept on disk by prompt."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import torch
from aiohttp import web
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput

from harness.upstreams import text_of

MODEL = "google/flan-t5-base"
ANSWER_TOKENS = 32
BATCH = 12
# How long a batch waits for company, in seconds.
GATHER = 0.5


def prompt_of(messages):
    """T5 has no chat template. This one is the same for every arm."""
    return "\n".join([*map(text_of, messages), "Answer:"])


class Reader:
    def __init__(self, name=MODEL):
        self.tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**6)
        # The same function as the checkpoint's `gelu_new`, in one kernel.
        self.model = AutoModelForSeq2SeqLM.from_pretrained(name, dense_act_fn="gelu_pytorch_tanh").eval()
        self.folder = platformdirs.user_cache_path("winnow-bench") / name / str(self.model.dtype)
        self.folder.mkdir(parents=True, exist_ok=True)

    def file(self, prompt):
        return self.folder / hashlib.sha256(prompt.encode()).hexdigest()

    def answers(self, prompts):
        new = sorted({prompt for prompt in prompts if not self.file(prompt).exists()}, key=len)
        for start in range(0, len(new), BATCH):
            batch = new[start : start + BATCH]
            for prompt, answer in zip(batch, self._generate(batch), strict=True):
                self.file(prompt).write_text(answer)
        return [self.file(prompt).read_text() for prompt in prompts]

    @torch.inference_mode()
    def _generate(self, prompts):
        """Greedy. On a CPU a batch slows the encoder, through padding, and speeds the decoder."""
        states = [self.model.encoder(**self.tokenizer(p, return_tensors="pt")).last_hidden_state[0] for p in prompts]
        pad = torch.nn.utils.rnn.pad_sequence
        ids = self.model.generate(
            encoder_outputs=BaseModelOutput(pad(states, batch_first=True)),
            attention_mask=pad([torch.ones(len(state), dtype=torch.long) for state in states], batch_first=True),
            max_new_tokens=ANSWER_TOKENS,
        )
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)


def reader_app(reader):
    waiting, worker = [], ThreadPoolExecutor(1)

    def answer(prompt):
        batch = [waiting.pop(0) for _ in range(len(waiting))] if not reader.file(prompt).exists() else []
        return reader.answers([prompt, *batch])[0], len(reader.tokenizer.encode(prompt))

    async def complete(request):
        prompt = prompt_of((await request.json())["messages"])
        if not reader.file(prompt).exists():
            waiting.append(prompt)
            await asyncio.sleep(GATHER)
        text, size = await asyncio.get_running_loop().run_in_executor(worker, answer, prompt)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return web.json_response({"object": "chat.completion", "choices": [choice], "usage": {"prompt_tokens": size}})

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/chat/completions", complete)
    return app
