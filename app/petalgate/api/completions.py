"""`POST /v1/completions`."""

from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from petalgate.api.body import JsonRoute
from petalgate.api.chunks import ChoicesEncoder
from petalgate.api.options import GenerationOptions, TokenCount
from petalgate.api.reply import Reply
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Delta, Prompt

router = APIRouter(route_class=JsonRoute)

_TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0, lt=2**32)]], Field(fail_fast=True)]


class CompletionRequest(GenerationOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]}
    )
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        **GenerationOptions.refused,
        "suffix": ("",),
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (),
    }

    prompt: (
        str
        | _TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_TokenIds], Field(fail_fast=True)]
    )
    """A text, token ids, or a list of either."""
    max_tokens: TokenCount = 16

    def prompts(self) -> tuple[Prompt, ...]:
        given: list[Any] = [self.prompt] if isinstance(self.prompt, str) else list(self.prompt)
        if not given or isinstance(given[0], int):
            given = [given]
        if [] in given:
            raise InvalidRequestError("the prompt is empty", "prompt")
        return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in given)


class _Encoder(ChoicesEncoder):
    whole_object = chunk_object = "text_completion"

    def streamed_choices(self, delta: Delta) -> list[dict[str, Any]]:
        return [self.whole_choice(delta)] if delta.text or delta.finish else []

    def whole_choice(self, delta: Delta) -> dict[str, Any]:
        return {"index": delta.choice, "text": delta.text, "logprobs": None, "finish_reason": delta.finish}


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest) -> Response:
    """Continues a text. With `stream`, the reply is server-sent events that end in `[DONE]`."""
    request = body.request("cmpl-", body.prompts(), body.max_tokens)
    return Reply(request, lambda generation: _Encoder(generation, body.stream_options), stream=body.stream)
