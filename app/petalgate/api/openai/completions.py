"""`POST /v1/completions`."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from petalgate.api.body import JsonRoute
from petalgate.api.chunks import ChoicesEncoder
from petalgate.api.logprobs import Aligner, legacy_shape, place_in
from petalgate.api.options import StreamOptions, Texts, TokenCount, TokenIds
from petalgate.api.reply import reply
from petalgate.api.state import ThePool, TheSettings, tokenizer_turn
from petalgate.api.structure import ChoicesOptions
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate_proto.limits import MAX_TOP_LOGPROBS

router = APIRouter(route_class=JsonRoute)


class CompletionRequest(ChoicesOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]}
    )
    refused: ClassVar[dict[str, tuple[object, ...]]] = {**ChoicesOptions.refused, "suffix": ("",)}

    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    """A text, token ids, or a list of either."""
    max_tokens: TokenCount = Field(
        default=16, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    echo: bool = False
    """Puts the prompt before the reply. With `logprobs`, it scores the prompt."""
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    """Refused unless it equals `n`."""

    def prompts(self) -> tuple[str | tuple[int, ...], ...]:
        given: list[Any] = [self.prompt] if isinstance(self.prompt, str) else list(self.prompt)
        if not given or isinstance(given[0], int):
            given = [given]
        if [] in given:
            raise InvalidRequestError("the prompt is empty", "prompt")
        return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in given)


class _Encoder(ChoicesEncoder):
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, options: StreamOptions, echoes: list[str]) -> None:
        super().__init__(generation, options)
        self._echoes = echoes
        self._echoed: set[int] = set()
        self._aligners: dict[int, Aligner] = defaultdict(Aligner)

    def streamed_choices(self, delta: Delta) -> list[dict[str, Any]]:
        choice = self.whole_choice(delta)
        return [choice] if choice["text"] or delta.finish or delta.prompt_logprobs else []

    def whole_choice(self, delta: Delta) -> dict[str, Any]:
        request = self._generation.request
        text, logprobs = delta.text, None
        echo = self._echoes[delta.choice // request.n] if self._echoes else ""
        if echo and delta.choice not in self._echoed:
            self._echoed.add(delta.choice)
            text = echo + text
        if request.logprobs is not None:
            generated = [
                (score, len(echo) + offset) for score, offset in self._aligners[delta.choice].release(delta)
            ]
            logprobs = legacy_shape(
                place_in(echo, delta.prompt_logprobs) + generated if delta.prompt_logprobs else generated
            )
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}


@router.post("/v1/completions")
async def create_completion(
    body: CompletionRequest, pool: ThePool, settings: TheSettings, http: Request
) -> Response:
    """Continues a text. With `stream`, the reply is server-sent events that end in `[DONE]`."""
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequestError("best_of is not supported", "best_of")
    prompts = body.prompts()
    request = body.request(
        "cmpl-",
        prompts,
        body.max_tokens,
        n=body.n,
        constraint=body.constraint(),
        logprobs=body.logprobs,
        score_prompt=body.echo and body.logprobs is not None,
    )
    echoes = []
    if body.echo:
        model = pool.describe(request.model).model
        async with tokenizer_turn(http):
            echoes = [p if isinstance(p, str) else await pool.detokenize(model, p) for p in prompts]
    ping = settings.ping_interval if body.stream else None
    return reply(request, lambda generation: _Encoder(generation, body.stream_options, echoes), ping)
