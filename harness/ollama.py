"""A real Ollama on a port of its own, with a small model that is good for protocol and timing, not for answers."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
from aiohttp import web
from huggingface_hub import snapshot_download

from harness.servers import eventually, free_port, serving

MODEL = "smollm2"
_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODELFILE = '''FROM {weights}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
'''


def _is_up(url, process, log):
    assert process.poll() is None, log.read_text()
    try:
        return httpx.get(f"{url}/api/version", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def running_ollama(folder, trained=None, threads=None, **settings):
    """Gives the URL of a fresh server that has MODEL, unloaded. Its log is `folder`/ollama.log.

    `settings` are further variables, such as OLLAMA_CONTEXT_LENGTH. A `folder` used before keeps its model.
    Ollama caps the window at the `trained` length. Past the real 8,192 the answers are noise, but the timing is real.
    On busy cores its threads wait for each other, so that `threads=1` is several times faster there.
    """
    folder.mkdir(parents=True, exist_ok=True)
    url, log = f"http://127.0.0.1:{free_port()}", folder / "ollama.log"
    own = {"HOME": folder, "OLLAMA_MODELS": folder / "models", "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": 1, **settings}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    environment = inherited | {name: str(value) for name, value in own.items()}
    with log.open("wb") as output:
        process = subprocess.Popen(["ollama", "serve"], env=environment, stdout=output, stderr=output)
    try:
        eventually(lambda: _is_up(url, process, log))
        if not httpx.get(f"{url}/api/tags", trust_env=False).json()["models"]:
            _create(folder, environment, trained, threads)
        yield url
    finally:
        process.terminate()
        process.wait(30)


@contextmanager
def recorded(url):
    """Gives a URL that leads to the server at `url`, and the JSON bodies that have been sent through it."""
    bodies = []

    async def forward(request):
        if body := await request.read():
            bodies.append(await request.json())
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            reply = await client.request(request.method, request.path_qs, content=body)
        headers = {"content-type": reply.headers["content-type"]}
        return web.Response(status=reply.status_code, body=reply.content, headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    with serving(app) as front:
        yield front, bodies


def _create(folder, environment, trained, threads):
    weights = folder / "weights"
    weights.mkdir(exist_ok=True)
    snapshot = snapshot_download(_WEIGHTS, allow_patterns=["model.safetensors", "config.json", "tokenizer*.json"])
    # Ollama refuses the hub cache's symbolic links.
    shutil.copytree(snapshot, weights, dirs_exist_ok=True)
    if trained:
        config = json.loads((weights / "config.json").read_text())
        (weights / "config.json").write_text(json.dumps({**config, "max_position_embeddings": trained}))
    parameters = f"PARAMETER num_thread {threads}\n" if threads else ""
    (folder / "Modelfile").write_text(_MODELFILE.format(weights=weights) + parameters)
    command = ["ollama", "create", MODEL, "-f", folder / "Modelfile"]
    created = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert created.returncode == 0, created.stderr
    shutil.rmtree(weights)
