"""`/v1/responses`: create, retrieve, cancel and delete."""

import time
from collections.abc import AsyncIterator
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, Header, Query, Request, Response

from petalgate.access.authority import TOKEN_SECONDS, Authority, Caller
from petalgate.api.body import JsonRoute
from petalgate.api.dialogue.conversation import Dialogue, Turn
from petalgate.api.dialogue.shapes import template_variables
from petalgate.api.encoding import PING, dumps, json_response
from petalgate.api.errors import NotFoundError, TooLargeError, error_body
from petalgate.api.reply import Reply, begin, event_stream
from petalgate.api.responses.events import Narrator, response_id_of
from petalgate.api.responses.runs import Run, Runs
from petalgate.api.responses.shapes import ITEMS, Item, ItemReference, ResponseRequest, turns_of
from petalgate.api.responses.store import Event, Stored
from petalgate.api.state import TheCaller, ThePool, TheSettings
from petalgate.api.structure import format_constraint
from petalgate.pool.errors import GatewayError, InvalidRequestError
from petalgate.pool.generation import Generation

router = APIRouter(route_class=JsonRoute)


async def _runs(request: Request) -> Runs:
    runs: Runs = request.app.state.runs
    return runs


_TheRuns = Annotated[Runs, Depends(_runs)]


@router.post("/v1/responses")
async def create_response(
    body: ResponseRequest,
    pool: ThePool,
    runs: _TheRuns,
    caller: TheCaller,
    settings: TheSettings,
    http: Request,
) -> Response:
    """With `background`, the response goes on whatever becomes of the connection."""
    if body.background and not body.store:
        raise InvalidRequestError("background needs store: true", "background")
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequestError(
            "include: logprobs are not supported here; use /v1/chat/completions", "include"
        )
    items = [
        *await _history(runs, caller, body.previous_response_id),
        *await _resolve(runs, caller, body.items(), settings.max_body),
    ]
    if not (turns := turns_of(items)):
        raise InvalidRequestError("input has no message", "input")
    dialogue = Dialogue(
        pool.describe(body.model or None),
        [Turn("system", body.instructions), *turns] if body.instructions else turns,
        body.tool_use(),
        format_constraint(body.text.format.type, body.text.format.schema_, "text.format"),
        template_variables(body.chat_template_kwargs, body.reasoning.effort),
    )
    request = dialogue.request(body, "resp_", body.max_output_tokens)

    async def respond(generation: Generation) -> Response:
        narrator = Narrator(generation, dialogue, body.echoed())
        run = runs.start(generation, narrator, ITEMS.dump_json(items), stored=body.store)
        await run.begun()
        if body.stream:
            return _stream(run.follow(-1), settings.ping_interval, None if body.background else run)
        if not body.background:
            await run.ended()
            if run.error:
                raise run.error
        return json_response(run.response)

    if not body.background:
        return Reply(request, respond)
    generation = begin(http.scope, request)
    try:
        await generation.accepted(or_queued=True)
        return await respond(generation)
    except BaseException:
        generation.close()
        raise


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str,
    runs: _TheRuns,
    caller: TheCaller,
    settings: TheSettings,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=2**62)] = -1,
    last_event_id: Annotated[int, Header(ge=-1, lt=2**62)] = -1,
) -> Response:
    """With `stream`, the events after the cursor. Past the last one it is a 204, which stops an EventSource."""
    run = runs.find(response_id)
    stored = await _find(runs, caller, response_id)
    if not stream:
        return json_response(run.response if run and stored.running else orjson.loads(stored.body))
    after = max(starting_after, last_event_id)
    if not stored.running and not await runs.store.events(response_id, after):
        return Response(status_code=204)
    return _stream(runs.follow(response_id, after), settings.ping_interval)


@router.post("/v1/responses/{response_id}/token")
async def create_token(response_id: str, runs: _TheRuns, caller: TheCaller, http: Request) -> Response:
    """For an EventSource, which can send no header: with `?token=`, this one response can be read without a key."""
    await _find(runs, caller, response_id)
    authority: Authority = http.app.state.authority
    expires_at = int(time.time()) + TOKEN_SECONDS
    return json_response({"token": authority.token(response_id, expires_at), "expires_at": expires_at})


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(response_id: str, runs: _TheRuns, caller: TheCaller) -> Response:
    """A response that is already over stays as it is."""
    return json_response(orjson.loads((await _stop(runs, caller, response_id)).body))


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, runs: _TheRuns, caller: TheCaller) -> Response:
    await _stop(runs, caller, response_id)
    await runs.store.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _find(runs: Runs, caller: Caller, response_id: str, param: str | None = None) -> Stored:
    # Another key's response is not told apart from none.
    if (stored := await runs.store.get(response_id)) and caller.owns(stored.owner):
        return stored
    raise NotFoundError(f"there is no stored response {response_id[:100]!r}", param)


async def _stop(runs: Runs, caller: Caller, response_id: str) -> Stored:
    await _find(runs, caller, response_id)
    if run := runs.find(response_id):
        run.generation.close()
        await run.ended()
    stored = await _find(runs, caller, response_id)
    if stored.running:
        raise InvalidRequestError("another gateway is running this response; ask that one")
    return stored


async def _history(runs: Runs, caller: Caller, response_id: str | None) -> list[Item]:
    if response_id is None:
        return []
    stored = await _find(runs, caller, response_id, "previous_response_id")
    if stored.running:
        raise InvalidRequestError("the previous response is still running", "previous_response_id")
    return ITEMS.validate_json(await runs.store.input(response_id)) + ITEMS.validate_python(
        orjson.loads(stored.body)["output"]
    )


async def _resolve(runs: Runs, caller: Caller, items: list[Item], max_bytes: int) -> list[Item]:
    """With each reference replaced by its item. A short reference must not stand for any amount of reading."""
    resolved: list[Item] = []
    read_bytes = 0
    for item in items:
        if not isinstance(item, ItemReference):
            resolved.append(item)
            continue
        stored = await _find(runs, caller, response_id_of(item.id), "input")
        if (read_bytes := read_bytes + len(stored.body)) > max_bytes:
            raise TooLargeError(
                f"the referenced responses are larger than {max_bytes} bytes (--max-body)", "input"
            )
        found = [output for output in orjson.loads(stored.body)["output"] if output["id"] == item.id]
        if not found:
            raise NotFoundError(f"there is no stored item {item.id[:100]!r}", "input")
        resolved += ITEMS.validate_python(found)
    return resolved


def _stream(
    batches: AsyncIterator[list[Event]], ping_seconds: float, foreground: Run | None = None
) -> Response:
    async def framed() -> AsyncIterator[bytes]:
        try:
            async for events in batches:
                yield b"".join(
                    b"id: %d\nevent: %s\ndata: %s\n\n" % (e.number, e.type.encode(), e.data) for e in events
                )
            # SDKs raise on this, whereas they take `response.failed` for an ordinary event.
            if foreground and foreground.error:
                raise foreground.error
        except GatewayError as error:
            body = error_body(error)
            yield b"event: error\ndata: %s\n\n" % dumps({**body["error"], **body, "type": "error"})

    return event_stream(framed(), ping_seconds, lambda: PING)
