"""The work on a request that comes before the queue: compiling its schemas, and counting its tokens."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request

from petalgate.auth.rate_limit import TokenizerLimiter
from petalgate.chat.conversation import Conversation
from petalgate.pool.errors import GenerationCancelledError
from petalgate.pool.pool import WorkerPool
from petalgate.pool.request import Constraint, Prompt
from petalgate.server.http.dependencies import tokenizer_lock

_T = TypeVar("_T")

# Clients count the tokens of overlong texts in order to cut them, but the tokenizer's memory needs a bound.
_MAX_CONTEXT_LENGTHS = 16
_SCHEMA_THREADS = ThreadPoolExecutor(4, thread_name_prefix="schema")
# Larger schemas wait in a line of their own, so that they hold up no ordinary request of the same key.
_ORDINARY_SCHEMA_BYTES = 2**17


async def compile_schemas(
    http: Request | None, compile_: Callable[[], _T], *, stored_tools: bool = False
) -> _T:
    """A large schema takes seconds, for which the event loop must not stop."""
    # A program that calls a route's function itself has no HTTP request.
    if http is None or not ((size := getattr(http.state, "schema_bytes", 0)) or stored_tools):
        return compile_()
    limiter: TokenizerLimiter = http.app.state.authenticator.tokenizer_limiter
    line = f"{http.state.caller.owner} {'large' if size > _ORDINARY_SCHEMA_BYTES else 'ordinary'} schemas"
    async with limiter.acquire(line, http.app.state.settings.queue_timeout):
        if await http.is_disconnected():
            raise GenerationCancelledError("the client left while its schemas waited")
        return await asyncio.wrap_future(_SCHEMA_THREADS.submit(compile_))


async def compile_conversation(
    http: Request | None, build: Callable[[], Conversation], *, stored_tools: bool = False
) -> tuple[Conversation, Constraint | None]:
    def compile_() -> tuple[Conversation, Constraint | None]:
        conversation = build()
        return conversation, conversation.constraint()

    return await compile_schemas(http, compile_, stored_tools=stored_tools)


async def tokenize_prompt(http: Request, model: str, prompt: Prompt, *, bare: bool = False) -> list[int]:
    pool: WorkerPool = http.app.state.pool
    async with tokenizer_lock(http):
        (result,) = await pool.tokenize(
            model, (prompt,), _MAX_CONTEXT_LENGTHS * pool.context_length(model), bare=bare
        )
    return list(result.token_ids)
