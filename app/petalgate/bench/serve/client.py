"""Streamed requests to an OpenAI-compatible server, with the time of each piece of text."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiohttp
import orjson

from petalgate.bench.settings import ServeSettings

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
_MAX_LINE_BYTES = 2**24
_MAX_ERROR_CHARACTERS = 200
_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=30)
# What reading JSON of another shape raises.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class RequestError(Exception):
    def __init__(self, message: str, *, transient: bool = False) -> None:
        """A `transient` error is one that a server gives while it starts."""
        super().__init__(" ".join(message.split())[:_MAX_ERROR_CHARACTERS])
        self.transient = transient


@dataclass
class RequestResult:
    # When the request was due, so that a wait for a free client counts as latency.
    due: float
    text_times: list[float] = field(default_factory=list)
    usage_tokens: int | None = None
    error: RequestError | None = None

    @property
    def tokens(self) -> int:
        return len(self.text_times) if self.usage_tokens is None else self.usage_tokens


class LoadClient:
    """Sends the requests of a sweep. It uses aiohttp, whose low cost per event keeps it out of the figures."""

    def __init__(self, settings: ServeSettings) -> None:
        self.model = settings.model
        self._base = settings.url.rstrip("/").removesuffix("/v1") + "/v1"
        self._is_chat = settings.endpoint == "chat"
        self._options = settings.model_dump(include={"max_tokens", "temperature"})
        self._options |= {"stream": True, "stream_options": {"include_usage": True}}
        if settings.ignore_eos:
            self._options["ignore_eos"] = True
        key = settings.api_key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=settings.request_timeout),
            # A compressor would hold tokens back.
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def find_model(self) -> None:
        if self.model:
            return
        try:
            async with self._session.get(f"{self._base}/models", timeout=_LISTING_TIMEOUT) as response:
                await _require_success(response)
                models = orjson.loads(await response.read())["data"]
            if not models:
                raise RequestError("it lists no model", transient=True)
            self.model = str(models[0]["id"])
        except (aiohttp.ClientError, OSError) as error:
            raise _connection_error(error) from error
        except _MALFORMED as error:
            raise RequestError("its list of models is not OpenAI's; give --model") from error

    async def stream(self, prompt: str, due: float) -> RequestResult:
        reply = RequestResult(due)
        body = {**self._options, "model": self.model}
        if self._is_chat:
            route, body["messages"] = "chat/completions", [{"role": "user", "content": prompt}]
        else:
            route, body["prompt"] = "completions", prompt
        try:
            async with self._session.post(f"{self._base}/{route}", json=body) as response:
                await _require_success(response)
                await _read_events(response, reply)
        except RequestError as error:
            reply.error = error
        except (aiohttp.ClientError, OSError) as error:
            reply.error = _connection_error(error)
        except _MALFORMED:
            reply.error = RequestError("an event is not an OpenAI chunk")
        return reply


async def _read_events(response: aiohttp.ClientResponse, reply: RequestResult) -> None:
    if response.content_type != "text/event-stream":
        raise RequestError(f"the reply is {response.content_type}, not a stream of events")
    finished = False
    async for arrived, data in _data_lines(response):
        if data == b"[DONE]":
            # Reading on to the end keeps the connection for the next request.
            finished = True
            continue
        chunk = orjson.loads(data)
        if chunk.get("error"):
            raise RequestError(f"in the stream: {_error_message(data)}")
        if (tokens := (chunk.get("usage") or {}).get("completion_tokens")) is not None:
            reply.usage_tokens = int(tokens)
        for choice in chunk.get("choices") or ():
            if choice.get("text") or any(map((choice.get("delta") or {}).get, _TEXT_FIELDS)):
                reply.text_times.append(arrived)
            finished = finished or bool(choice.get("finish_reason"))
    if not finished:
        raise RequestError("the stream ended early")


async def _data_lines(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    rest = b""
    async for received in response.content.iter_any():
        arrived = time.perf_counter()
        *lines, rest = (rest + received).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise RequestError("an event is larger than 16 MiB")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield arrived, data


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        message = _error_message(await response.content.read(2**16))
        raise RequestError(f"HTTP {response.status}: {message}", transient=response.status > 501)


def _error_message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])
    except _MALFORMED:
        return body.decode(errors="replace")


def _connection_error(error: Exception) -> RequestError:
    if isinstance(error, aiohttp.InvalidURL):
        return RequestError("the URL is not valid")
    if isinstance(error, TimeoutError):
        return RequestError("timed out", transient=True)
    return RequestError(str(error) or type(error).__name__, transient=True)
