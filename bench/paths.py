"""Time added on every other path: each policy, API, upstream and store, agent runs and Chinese text.

    python -m bench.paths

None of these inputs was tuned on: the chats are the last of their suites. It needs redis-server.
"""

import asyncio
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

import yaml

from bench import peers
from bench.peers import row, table
from bench.suites import read_suite
from bench.traffic import traffic, turns, unseen
from bench.yardstick import DIRECT, GATEWAY_CONFIG
from harness.formats import APIS, as_api, encoded
from harness.stores import running_redis

TURNS = 40
_WORDS = """我们 今天 明天 项目 数据库 客户 会议 预算 报告 问题 需要 已经 可以 应该 讨论 检查
修改 完成 上海 北京 合同 时间 价格 方案 测试 服务器 订单 仓库 发票 旅行 火车 酒店
医生 孩子 学校 晚饭 周末 天气 因为 所以 但是 如果 非常 比较 重要"""
WORDS = _WORDS.split()


def chinese(count):
    rng = random.Random(count)

    def sentence():
        return "".join(rng.choices(WORDS, k=12)) + "。"

    return [
        {"role": ("user", "assistant")[number % 2], "content": "".join(sentence() for _ in range(2 + number % 2 * 20))}
        for number in range(count)
    ]


def cases(suites):
    """Each kind of input, small and large: its successive message lists."""
    chats = [read_suite(suites, name) for name in ("locomo", "longmemeval")]
    runs = sorted((run["messages"] for run in read_suite(suites, "coding-agents")), key=lambda run: len(str(run)))
    questions = [[probe["question"] for each in suite[::-1] for probe in each["probes"]][:TURNS] for suite in chats]
    asked = [f"我之前说的{a}和{b}是什么时候？" for a, b in zip(WORDS, WORDS[3:], strict=False)][:TURNS]

    def rounds(run):
        return [run[: index + 1] for index, message in enumerate(run) if message["role"] == "tool"][-TURNS // 2 :]

    return {
        "chat": lambda size: list(turns(unseen(chats[size][-1]["messages"]), questions[size])),
        "agent": lambda size: rounds(unseen(runs[(len(runs) // 3, -1)[size]])),
        "Chinese": lambda size: list(turns(unseen(chinese((100, 500)[size])), asked)),
    }


async def measure(client, name, peer, make, api="chat", model="cached", **headers):
    cells = []
    for size in (0, 1):
        bodies = [encoded({**as_api(api, messages, []), "model": model}) for messages in make(size)]
        firsts = [encoded({**as_api(api, make(size)[0], []), "model": model}) for _ in range(2)]
        cold = await client.added_ms(peer.url, [*firsts, bodies[0]], APIS[api].path, **headers)
        await asyncio.sleep(0.3)
        warm = await client.added_ms(peer.url, bodies[1:], APIS[api].path, **headers)
        cells += [f"{len(bodies[0]) / 1000:.0f}", f"{warm:.1f}", f"{cold:.0f}"]
    row(name, *cells)


async def main():
    args = peers.parser(__doc__).parse_args()
    inputs = cases(args.suites)
    config = yaml.safe_load(GATEWAY_CONFIG.read_text())
    config["models"]["translated"] = {"provider": "mistral", "base_url": DIRECT, **config["models"]["cached"]}
    table("path", "small: kB", "next turn", "unseen", "large: kB", "next turn", "unseen")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "config.yaml").write_text(yaml.safe_dump(config))
        async with traffic() as client:
            with peers.floor() as peer:
                await measure(client, "the floor", peer, inputs["chat"])
            with peers.gateway(home, home / "config.yaml") as peer:
                await client.seconds(peer.url, encoded({"model": "translated", "messages": inputs["chat"](0)[0]}))
                for policy in ("auto", "dycp", "acm", "recent", "off"):
                    await measure(client, f"`{policy}`", peer, inputs["chat"], **{"x-winnow-policy": policy})
                for api in ("responses", "messages"):
                    await measure(client, f"/v1/{api}", peer, inputs["chat"], api)
                await measure(client, "agent run", peer, inputs["agent"])
                await measure(client, "agent run, no prompt cache", peer, inputs["agent"], model="flat")
                await measure(client, "Chinese", peer, inputs["Chinese"])
                await measure(client, "through litellm", peer, inputs["chat"], model="translated")
            with running_redis(home) as redis, peers.gateway(home, WINNOW_REDIS_URL=redis.url) as peer:
                await measure(client, "Redis", peer, inputs["chat"])


if __name__ == "__main__":
    asyncio.run(main())
