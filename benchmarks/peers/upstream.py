"""The synthetic worker's twin in HTTP, for the peers: the same tokens at the same pace, an event for each.

Usage: python upstream.py TOKENS_PER_SECOND TOKENS_PER_WRITE
"""

import itertools
import socket
import sys

import orjson
import uvloop
from aiohttp import web

from petalgate.bench.transport.token_schedule import MODEL, TOKEN_TEXT, TokenSchedule


def event(delta: dict[str, str], finish: str | None = None) -> bytes:
    envelope = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return b"data: " + orjson.dumps({**envelope, "choices": [choice]}) + b"\n\n"


OPENING = event({"role": "assistant", "content": ""})
# LiteLLM cuts a stream that repeats one text 100 times, so the case alternates.
TOKENS = [event({"content": text}) for text in (TOKEN_TEXT, TOKEN_TEXT.upper())]
CLOSING = event({}, "length") + b"data: [DONE]\n\n"


def application(schedule: TokenSchedule) -> web.Application:
    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(OPENING)
        tokens = itertools.cycle(TOKENS)
        async for size in schedule.writes(body.get("max_tokens") or body["max_completion_tokens"]):
            await response.write(b"".join(itertools.islice(tokens, size)))
        await response.write_eof(CLOSING)
        return response

    async def describe(_: web.Request) -> web.Response:
        return web.json_response({"served_model_name": MODEL, "is_generation": True})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    # What sglang-router asks of a worker before it uses it.
    for path in ("/health", "/server_info", "/get_server_info", "/model_info", "/get_model_info"):
        app.router.add_get(path, describe)
    return app


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    served = application(TokenSchedule(float(sys.argv[1]), int(sys.argv[2])))
    web.run_app(served, sock=listener, print=None, access_log=None, loop=uvloop.new_event_loop())
