"""The yardstick's bill through one gateway, through workers, and through three replicas behind round-robin nginx.

    python -m bench.replicas [--suite locomo] [--limit 3]

The replicas run twice: with Redis throughout, and with Redis killed midway. It fails if a request is lost, or if
sharing a store moves the bill by more than 2%. It needs nginx and redis-server.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from bench import peers
from bench.yardstick import GATEWAY_CONFIG
from gateway.search.lexicon import load_lexicon
from harness.servers import eventually, free_port, running_gateway
from harness.stores import running_redis

TOLERANCE = 0.02
NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; client_max_body_size 100m; client_body_buffer_size 10m; client_body_temp_path body;
    proxy_temp_path proxy; fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream winnow {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        # No second try, so that a request which a replica loses is seen to be lost.
        location / {{ proxy_pass http://winnow; proxy_http_version 1.1; proxy_buffering off; proxy_next_upstream off; }}
    }}
}}
"""


@contextmanager
def balanced(folder, gateways):
    port = free_port()
    servers = " ".join(f"server {gateway.url.removeprefix('http://')};" for gateway in gateways)
    (folder / "nginx.conf").write_text(NGINX.format(port=port, servers=servers))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually((folder / "nginx.pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def measure(args, lexicon, replicas=1, workers=1, kill_after=None):
    config = yaml.safe_load(GATEWAY_CONFIG.read_text())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {}
        if replicas > 1:
            redis = stack.enter_context(running_redis(folder))
            env = {"WINNOW_REDIS_URL": redis.url}
        homes = [folder / str(number) for number in range(replicas)]
        for home in homes:
            shutil.copytree(lexicon, home / "cache")
        gateways = [stack.enter_context(running_gateway(home, config, "--workers", workers, env=env)) for home in homes]
        url = stack.enter_context(balanced(folder, gateways))
        arguments = f"bill {args.suite} --model cached --limit {args.limit}"
        command = peers.yardstick_command(args.suites, f"{url}/v1", arguments)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as yardstick:
            if kill_after:
                audits = gateways[0].home / "audit"
                eventually(lambda: sum(p.read_bytes().count(b"\n") for p in audits.glob("*.jsonl")) >= kill_after, 3600)
                redis.kill()
            figures = json.load(yardstick.stdout)
        audits = [gateway.audit() for gateway in gateways]
    marked = sum(line["fallback"] == "store" for lines in audits for line in lines)
    return {**figures, "audit_lines": list(map(len, audits)), "without_store": marked}


def main():
    parser = peers.parser(__doc__)
    parser.add_argument("--suite", default="locomo")
    parser.add_argument("--limit", type=int, default=3, help="use only the first N conversations")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as lexicon:
        load_lexicon(Path(lexicon))
        sys.exit(not compare(args, lexicon))


def compare(args, lexicon):
    def run(name, **setup):
        figures = measure(args, lexicon, **setup)
        print(f"{name}: {json.dumps(figures)}", flush=True)
        return figures

    one = run("one gateway")
    shared = [run("three workers", workers=3), run("three replicas", replicas=3)]
    killed = run("three replicas, Redis killed midway", replicas=3, kill_after=one["requests"] // 6)
    lost = any(each["faults"] or sum(each["audit_lines"]) != one["requests"] for each in (one, *shared, killed))
    alike = all(abs(each["bill"] / one["bill"] - 1) <= TOLERANCE for each in shared)
    return alike and killed["without_store"] and not lost


if __name__ == "__main__":
    main()
