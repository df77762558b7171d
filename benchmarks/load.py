"""The clients of every load: closed-loop, distinct 32-token prompts, 64 tokens each at temperature 1."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp

from petalgate_worker.model.loading.safetensors_source import SafetensorsSource

STANDARD_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What --model says.
MODEL = STANDARD_MODEL
PROMPT_TOKENS = 32
OUTPUT_TOKENS = 64

# Never the same prompt twice in a run, so that no cache helps.
_random = random.Random(0)


@dataclass
class Reply:
    text: str = ""
    tokens: int = 0
    # When each piece of text came.
    times: list[float] = field(default_factory=list)


def clients(count: int) -> str:
    return "1 client" if count == 1 else f"{count} clients"


def halves() -> tuple[str, str]:
    """The spans of the standard swarm's two nodes."""
    blocks = SafetensorsSource(MODEL).config["num_hidden_layers"]
    return f"0:{blocks // 2}", f"{blocks // 2}:{blocks}"


def prompt(length: int = PROMPT_TOKENS) -> list[int]:
    return [_random.randrange(1000, 40000) for _ in range(length)]


def prompts(clients: int, each: int) -> list[list[list[int]]]:
    return [[prompt() for _ in range(each)] for _ in range(clients)]


def body(token_ids: list[int], **options: object) -> dict[str, object]:
    standard = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 1}
    return {
        "prompt": token_ids,
        "stream": True,
        "stream_options": {"include_usage": True},
        **standard,
        **options,
    }


def open_session(key: str | None = None) -> aiohttp.ClientSession:
    # llama.cpp closes a connection after a stream, without saying that it will.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=600),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    )


async def stream(
    session: aiohttp.ClientSession, url: str, request: object, reply: Reply | None = None
) -> Reply:
    reply = reply or Reply()
    async with session.post(f"{url}/v1/completions", json=request) as response:
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                return reply
            if line.startswith(b"data: "):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise RuntimeError(chunk["error"]["message"])
                if chunk.get("usage"):
                    reply.tokens = chunk["usage"]["completion_tokens"]
                if chunk.get("choices"):
                    reply.text += chunk["choices"][0]["text"]
                    reply.times.append(time.perf_counter())
    raise RuntimeError("the stream ended early")


async def first_token_seconds(session: aiohttp.ClientSession, url: str, token_ids: list[int]) -> float:
    started = time.perf_counter()
    return (await stream(session, url, body(token_ids, max_tokens=1))).times[0] - started


def tokens_per_second(url: str, clients: int, each: int, **options: object) -> float:
    async def run() -> float:
        async with open_session() as session:

            async def client(own: list[list[int]]) -> int:
                return sum(
                    [(await stream(session, url, body(token_ids, **options))).tokens for token_ids in own]
                )

            await stream(session, url, body(prompt(), max_tokens=4, **options))
            started = time.perf_counter()
            tokens = await asyncio.gather(*map(client, prompts(clients, each)))
            return sum(tokens) / (time.perf_counter() - started)

    return asyncio.run(run())
