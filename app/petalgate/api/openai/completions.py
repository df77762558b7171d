"""`POST /v1/completions`."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from petalgate.api.openai.choices import ChoicesEncoder
from petalgate.api.openai.logprobs import completion_logprobs, locate_prompt_tokens
from petalgate.api.openai.reply_schemas import Completion
from petalgate.api.openai.structured_outputs import ChoicesOptions
from petalgate.api.prompts import compile_schemas
from petalgate.api.reply_schema import documented
from petalgate.api.sampling_options import StreamOptions, Texts, TokenCount, TokenIds
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta, FillInPrompt, Prompt
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import PoolDep, SettingsDep, tokenizer_lock
from petalgate.server.http.streaming import encoded_response
from petalgate_common.rpc.limits import MAX_TOP_LOGPROBS
from petalgate_proto.v1 import worker_pb2 as pb

router = APIRouter(route_class=JsonRoute)


class CompletionRequest(ChoicesOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]}
    )

    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    """A text, token ids, or a list of either."""
    max_tokens: TokenCount = Field(
        default=16, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    suffix: str = ""
    """The text after the reply, for a model that can fill in the middle."""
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

    def filled_in(self, model: pb.WorkerState) -> tuple[Prompt, ...]:
        texts = [prompt for prompt in self.prompts() if isinstance(prompt, str)]
        if self.echo or not texts:
            raise InvalidRequestError(
                "suffix cannot be used with echo, or with a prompt of token ids", "suffix"
            )
        if not model.HasField("chat_format"):
            raise InvalidRequestError("this model's workers must be upgraded to take a suffix", "suffix")
        return tuple(FillInPrompt(text, self.suffix) for text in texts)


class _CompletionEncoder(ChoicesEncoder):
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, options: StreamOptions, echoes: list[str]) -> None:
        super().__init__(generation, options)
        self._echoes = echoes
        self._echoed: set[int] = set()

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
            tokens = locate_prompt_tokens(echo, delta.prompt_logprobs) if delta.prompt_logprobs else []
            tokens += [(score, len(echo) + at) for score, at in self._aligners[delta.choice].release(delta)]
            logprobs = completion_logprobs(tokens)
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}


@router.post("/v1/completions", responses=documented(Completion, "`text_completion` objects."))
async def create_completion(
    body: CompletionRequest, pool: PoolDep, settings: SettingsDep, http: Request
) -> Response:
    """Continues a text. With `stream`, the reply is server-sent events that end in `[DONE]`."""
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequestError("best_of is not supported", "best_of")
    prompts = body.prompts()
    request = body.request(
        "cmpl-",
        body.filled_in(pool.model_state(body.model or None)) if body.suffix else prompts,
        body.max_tokens,
        n=body.n,
        constraint=await compile_schemas(http, body.constraint),
        logprobs=body.logprobs,
        score_prompt=body.echo and body.logprobs is not None,
    )
    echoes = []
    if body.echo:
        model = pool.model_state(request.model).model
        async with tokenizer_lock(http):
            echoes = [p if isinstance(p, str) else await pool.detokenize(model, p) for p in prompts]
    encoder = partial(_CompletionEncoder, options=body.stream_options, echoes=echoes)
    return encoded_response(request, encoder, settings.ping_interval if body.stream else None)
