"""What is stored with a background response, and how its generation and its event builder are rebuilt from that."""

import base64
from collections.abc import Iterable

import orjson

from petalgate.api.openai.responses.events import ResponseEventBuilder
from petalgate.api.openai.responses.schemas import ITEMS, ResponseRequest
from petalgate.api.openai.responses.tools import Toolbox
from petalgate.chat.conversation import Conversation
from petalgate.json_values import Json, dumps
from petalgate.pool.errors import GenerationFailedError
from petalgate.pool.generation import Generation
from petalgate.pool.request import SettledRequest
from petalgate.storage.responses import Checkpoint, ClaimedResponse
from petalgate_proto.v1 import worker_pb2 as pb

_FORMAT = 1


def event_builder(
    body: ResponseRequest, generation: Generation, conversation: Conversation, toolbox: Toolbox
) -> ResponseEventBuilder:
    packs_reasoning = "reasoning.encrypted_content" in body.include
    return ResponseEventBuilder(
        generation, conversation, body.echoed(), toolbox, packs_reasoning=packs_reasoning
    )


def make_checkpoint(body: Json, generation: Generation, model: pb.WorkerState) -> Checkpoint:
    """`body` is the request as the client sent it. Its input is stored apart, with that of earlier responses."""
    formats = pb.WorkerState(call_format=model.call_format, markers=model.markers)
    if model.HasField("chat_format"):
        formats.chat_format.CopyFrom(model.chat_format)
    settled = generation.settled()
    data = {
        "format": _FORMAT,
        "body": {name: value for name, value in body.items() if name != "input"},
        "formats": base64.b64encode(formats.SerializeToString()).decode(),
        "request": {**settled._asdict(), "message": base64.b64encode(settled.message).decode()},
    }
    return Checkpoint(generation.model, generation.prompt_tokens, dumps(data))


def rebuild(claimed: ClaimedResponse) -> tuple[Generation, ResponseEventBuilder]:
    """Feeds the stored deltas to a new builder, since a parser's state cannot be stored. This can take seconds."""
    assert claimed.checkpoint
    data = orjson.loads(claimed.checkpoint.data)
    if data["format"] != _FORMAT:
        raise GenerationFailedError(f"its checkpoint's format, {data['format']}, needs a newer Petalgate")
    body, items = ResponseRequest.model_validate(data["body"]), ITEMS.validate_json(claimed.items)
    settled = SettledRequest(**{**data["request"], "message": base64.b64decode(data["request"]["message"])})
    generation = Generation.restore(claimed.id, claimed.checkpoint.model, claimed.owner, settled)
    toolbox = body.toolbox(items)
    conversation = body.conversation(
        pb.WorkerState.FromString(base64.b64decode(data["formats"])), items, toolbox
    )
    builder = event_builder(body, generation, conversation, toolbox)
    builder.response.update(orjson.loads(claimed.body))
    replayed = []
    if claimed.progress:
        generation.replay(*claimed.progress)
        builder.started()
        replayed = [event for delta in claimed.progress.deltas for event in builder.advance(delta)]
    if _outline(replayed) != _outline(orjson.loads(event.data) for event in claimed.events):
        raise GenerationFailedError("this version of Petalgate parses its stored text into other events")
    return generation, builder


def _outline(events: Iterable[Json]) -> list[object]:
    """What later events build on: the items with their ids, and their text."""
    return [
        (event["type"], event.get("delta"), *map(event.get("item", {}).get, ("id", "call_id")))
        for event in events
        if "output_index" in event
    ]
