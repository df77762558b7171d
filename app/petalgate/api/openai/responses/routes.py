"""`/v1/responses`: create, retrieve, cancel and delete."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

import orjson
from fastapi import APIRouter, Header, Path, Query, Request, Response

from petalgate.api.openai.responses.checkpoint import event_builder, make_checkpoint
from petalgate.api.openai.responses.events import response_id_of
from petalgate.api.openai.responses.reply_schemas import DeletedResponse, ResponseObject, ResponseToken
from petalgate.api.openai.responses.schemas import ITEMS, Item, ItemReference, ResponseRequest
from petalgate.api.openai.responses.tags import id_prefix
from petalgate.api.prompts import compile_conversation
from petalgate.api.reply_schema import documented
from petalgate.auth.authenticator import TOKEN_SECONDS, Authenticator, Caller
from petalgate.json_values import Json, dumps
from petalgate.pool.errors import GatewayError, InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import CallerDep, PoolDep, RunnerDep, SettingsDep
from petalgate.server.http.encoding import SSE_PING, json_response
from petalgate.server.http.errors import (
    NotFoundError,
    PreviousResponseNotFoundError,
    TooLargeError,
    error_body,
)
from petalgate.server.http.response_runner import ResponseRun, ResponseRunner
from petalgate.server.http.streaming import GenerationResponse, admit_generation, event_stream
from petalgate.storage.responses import StoredEvent, StoredResponse, response_so_far

router = APIRouter(route_class=JsonRoute)

_SSE_EVENT = b"id: %d\nevent: %s\ndata: %s\n\n"
_RESPONSE_OR_EVENTS = documented(ResponseObject, "from `response.created` to the one that ends it.")

_ResponseId = Annotated[str, Path(description="The `id` that `POST /v1/responses` gave.")]


@router.post("/v1/responses", responses=_RESPONSE_OR_EVENTS)
async def create_response(
    body: ResponseRequest,
    pool: PoolDep,
    runner: RunnerDep,
    caller: CallerDep,
    settings: SettingsDep,
    http: Request,
) -> Response:
    """With `background`, the response goes on whatever becomes of the connection."""
    if body.background and not body.store:
        raise InvalidRequestError("background needs store: true", "background")
    if "message.output_text.logprobs" in body.include:
        message = "include: logprobs are not supported here; use /v1/chat/completions"
        raise InvalidRequestError(message, "include")
    items = await _history(runner, caller, body.previous_response_id)
    items += await _dereference(runner, caller, body.items(), settings.max_body)
    toolbox = body.toolbox(items)
    model = pool.model_state(body.model or None)
    build = partial(body.conversation, model, items, toolbox)
    conversation, constraint = await compile_conversation(http, build, stored_tools=bool(toolbox.by_name))
    prefix = id_prefix(caller.owner, body.metadata)
    request = body.request(prefix, (conversation.chat(),), body.max_output_tokens, constraint=constraint)
    resumable = body.background and runner.keeps_checkpoints

    async def respond(generation: Generation) -> Response:
        run = runner.start(
            generation,
            event_builder(body, generation, conversation, toolbox),
            ITEMS.dump_json(items),
            stored=body.store,
            ping_seconds=settings.ping_interval,
            checkpoint=make_checkpoint(await http.json(), generation, model) if resumable else None,
        )
        await run.wait_created()
        if body.stream:
            batches = runner.follow(request.id, -1, run)
            return _stream(batches, -1, settings.ping_interval, None if body.background else run)
        if not body.background:
            await run.ended()
            if run.error:
                raise run.error
        return json_response(run.response)

    if not body.background:
        return GenerationResponse(request, respond)
    # The store counts the usage of a response that may move, with its last write.
    generation = await admit_generation(http.scope, request, count_usage=not resumable)
    try:
        await generation.accepted(or_queued=True)
        return await respond(generation)
    except BaseException:
        generation.close()
        raise


@router.get("/v1/responses/{response_id}", responses=_RESPONSE_OR_EVENTS)
async def retrieve_response(
    response_id: _ResponseId,
    runner: RunnerDep,
    caller: CallerDep,
    settings: SettingsDep,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=2**62)] = -1,
    last_event_id: Annotated[int, Header(ge=-1, lt=2**62)] = -1,
) -> Response:
    """With `stream`, the events after the cursor. Past the last one it is a 204, which stops an EventSource."""
    run = runner.find(response_id)
    stored = await _find(runner, caller, response_id)
    if not stream:
        return json_response(await _current(runner, response_id, stored, run))
    after = max(starting_after, last_event_id)
    if not stored.running and not await runner.store.events(response_id, after):
        return Response(status_code=204)
    return _stream(runner.follow(response_id, after), after, settings.ping_interval)


@router.post("/v1/responses/{response_id}/token", responses=documented(ResponseToken))
async def create_token(
    response_id: _ResponseId, runner: RunnerDep, caller: CallerDep, http: Request
) -> Response:
    """For an EventSource, which can send no header: with `?token=`, this one response can be read without a key."""
    await _find(runner, caller, response_id)
    authenticator: Authenticator = http.app.state.authenticator
    expires_at = int(time.time()) + TOKEN_SECONDS
    return json_response({"token": authenticator.token(response_id, expires_at), "expires_at": expires_at})


@router.post("/v1/responses/{response_id}/cancel", responses=documented(ResponseObject))
async def cancel_response(response_id: _ResponseId, runner: RunnerDep, caller: CallerDep) -> Response:
    """A response that is already over stays as it is."""
    return json_response(orjson.loads((await _stop(runner, caller, response_id)).body))


@router.delete("/v1/responses/{response_id}", responses=documented(DeletedResponse))
async def delete_response(response_id: _ResponseId, runner: RunnerDep, caller: CallerDep) -> Response:
    await _stop(runner, caller, response_id)
    await runner.store.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _find(
    runner: ResponseRunner, caller: Caller, response_id: str, param: str | None = None
) -> StoredResponse:
    # Another key's response is a 404 too, so that its existence does not leak.
    if (stored := await runner.store.get(response_id)) and caller.owns(stored.owner):
        return stored
    raise NotFoundError(f"there is no stored response {response_id[:100]!r}", param)


async def _current(
    runner: ResponseRunner, response_id: str, stored: StoredResponse, run: ResponseRun | None
) -> Json:
    if not stored.running:
        response: Json = orjson.loads(stored.body)
        return response
    # An end shows only once it is stored, since until then another gateway may give the response a different one.
    if run and not run.done and run.response["status"] in ("queued", "in_progress"):
        return run.response
    return await asyncio.to_thread(response_so_far, stored.body, await runner.store.all_events(response_id))


async def _stop(runner: ResponseRunner, caller: Caller, response_id: str) -> StoredResponse:
    if not (stored := await _find(runner, caller, response_id)).running:
        return stored
    await runner.cancel(response_id)
    return await _find(runner, caller, response_id)


async def _history(runner: ResponseRunner, caller: Caller, response_id: str | None) -> list[Item]:
    if response_id is None:
        return []
    try:
        stored = await _find(runner, caller, response_id)
    except NotFoundError as error:
        raise PreviousResponseNotFoundError(str(error), "previous_response_id") from error
    if stored.running:
        raise InvalidRequestError("the previous response is still running", "previous_response_id")
    inputs = ITEMS.validate_json(await runner.store.input(response_id))
    return inputs + ITEMS.validate_python(orjson.loads(stored.body)["output"])


async def _dereference(
    runner: ResponseRunner, caller: Caller, items: list[Item], max_bytes: int
) -> list[Item]:
    """`max_bytes` bounds the reading, since a short reference can name a large response."""
    resolved: list[Item] = []
    read_bytes = 0
    for item in items:
        if not isinstance(item, ItemReference):
            resolved.append(item)
            continue
        stored = await _find(runner, caller, response_id_of(item.id), "input")
        if (read_bytes := read_bytes + len(stored.body)) > max_bytes:
            message = f"the referenced responses are larger than {max_bytes} bytes (--max-body)"
            raise TooLargeError(message, "input")
        found = [output for output in orjson.loads(stored.body)["output"] if output["id"] == item.id]
        if not found:
            raise NotFoundError(f"there is no stored item {item.id[:100]!r}", "input")
        resolved += ITEMS.validate_python(found)
    return resolved


def _stream(
    batches: AsyncIterator[list[StoredEvent]],
    after: int,
    ping_seconds: float,
    foreground: ResponseRun | None = None,
) -> Response:
    async def framed() -> AsyncIterator[bytes]:
        last = after
        try:
            async for events in batches:
                last = events[-1].number
                yield b"".join(_SSE_EVENT % (each.number, each.type.encode(), each.data) for each in events)
            # SDKs raise on this, whereas they take `response.failed` for an ordinary event.
            if foreground and foreground.error:
                raise foreground.error
        except GatewayError as error:
            body = error_body(error)
            # Where the response may go on, the next number is that of its next event, which a client must not skip.
            number = last + 1 if foreground else last
            yield b"event: error\ndata: %s\n\n" % dumps(
                {**body["error"], **body, "type": "error", "sequence_number": number}
            )

    return event_stream(framed(), ping_seconds, lambda: SSE_PING)
