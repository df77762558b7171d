"""The work on a request that comes before the queue. Each key has one piece of it running at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request

from petalgate.chat.conversation import Conversation
from petalgate.pool.pool import WorkerPool
from petalgate.pool.request import Constraint, Prompt
from petalgate.server.http.dependencies import tokenizer_lock

_T = TypeVar("_T")

# Clients count the tokens of overlong texts in order to cut them, but the tokenizer's memory needs a bound.
_MAX_CONTEXT_LENGTHS = 16
_SCHEMA_THREADS = ThreadPoolExecutor(4, thread_name_prefix="schema")


async def compile_schemas(http: Request | None, compile_: Callable[[], _T], *, has_schemas: bool) -> _T:
    """A large schema takes seconds, for which the event loop must not stop."""
    # A program that calls a route's function itself has no HTTP request.
    if not has_schemas or http is None:
        return compile_()
    async with tokenizer_lock(http):
        return await asyncio.wrap_future(_SCHEMA_THREADS.submit(compile_))


async def compile_conversation(
    http: Request | None, build: Callable[[], Conversation], *, has_schemas: bool
) -> tuple[Conversation, Constraint | None]:
    def compile_() -> tuple[Conversation, Constraint | None]:
        conversation = build()
        return conversation, conversation.constraint()

    return await compile_schemas(http, compile_, has_schemas=has_schemas)


async def tokenize_prompt(http: Request, model: str, prompt: Prompt, *, bare: bool = False) -> list[int]:
    pool: WorkerPool = http.app.state.pool
    async with tokenizer_lock(http):
        (result,) = await pool.tokenize(
            model, (prompt,), _MAX_CONTEXT_LENGTHS * pool.context_length(model), bare=bare
        )
    return list(result.token_ids)
