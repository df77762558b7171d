import contextlib

import pytest
from aiohttp import test_utils, web

from petalgate.bench.serve.client import LoadClient
from petalgate.bench.settings import ServeSettings

TEXT = 'data: {"choices":[{"text":"a"}]}\n\n'
ROLE = 'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
CONTENT = 'data:{"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}\r\n\r\n'
USAGE = 'data: {"choices":[],"usage":{"completion_tokens":7}}\n\n'
DONE = "data: [DONE]\n\n"


async def reply_to(text, status=200, content_type="text/event-stream"):
    async def answer(request):
        assert request.headers["Authorization"] == "Bearer key"
        return web.Response(text=text, status=status, content_type=content_type)

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    async with test_utils.TestServer(app, host="127.0.0.1") as server:
        settings = ServeSettings(url=str(server.make_url("/v1/")), model="m", api_key="key")
        async with contextlib.aclosing(LoadClient(settings)) as client:
            return await client.stream("hi", 0)


@pytest.mark.parametrize(
    ("text", "events", "tokens"), [(TEXT + ": ping\n\n" + TEXT + USAGE + DONE, 2, 7), (ROLE + CONTENT, 1, 1)]
)
async def test_only_events_with_text_are_timed(text, events, tokens):
    reply = await reply_to(text)
    assert (reply.error, len(reply.text_times), reply.tokens) == (None, events, tokens)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([TEXT], "the stream ended early"),
        ([TEXT + 'data: {"error":{"message":"lost"}}\n\n' + DONE], "in the stream: lost"),
        (["data: [1]\n\n"], "an event is not an OpenAI chunk"),
        (['{"error":{"message":"too\\nbusy"}}', 429], "HTTP 429: too busy"),
        (["{}", 200, "application/json"], "the reply is application/json, not a stream of events"),
    ],
)
async def test_a_broken_reply_is_an_error(answer, message):
    assert str((await reply_to(*answer)).error) == message
