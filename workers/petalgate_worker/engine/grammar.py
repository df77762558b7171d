"""Constrained decoding, with llguidance."""

import asyncio
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from petalgate_proto.limits import MAX_GRAMMAR_CHARACTERS
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.errors import EngineError, InvalidRequestError
from petalgate_worker.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

_COMPILED_KEPT = 32
_END_OF_REASONING = b"</think>"


@dataclass(frozen=True)
class Grammar:
    # At its start; never advanced itself.
    matcher: "llguidance.LLMatcher"
    vocabulary: "llguidance.LLTokenizer"
    trigger: bytes


class Grammars:
    """Compiles on a thread of its own, and llguidance lets go of the GIL, so the batch runs on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._cached = functools.lru_cache(_COMPILED_KEPT)(self._compile)

    async def compile(self, constraint: pb.Constraint) -> Grammar:
        kind = constraint.WhichOneof("kind")
        if kind is None or len(text := getattr(constraint, kind)) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(
                f"a constraint is a schema, regex or grammar of up to {MAX_GRAMMAR_CHARACTERS} characters"
            )
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._cached, kind, text, constraint.trigger
        )

    @functools.cached_property
    def _vocabulary(self) -> "llguidance.LLTokenizer":
        import llguidance

        tokenizer = self._tokenizer
        return llguidance.LLTokenizer(
            tokenizer.to_json(), len(tokenizer.bytes), sorted(tokenizer.end_ids) or None
        )

    def _compile(self, kind: str, text: str, trigger: str) -> Grammar:
        # Imported on first use, so that a worker without it still serves everything else.
        try:
            import llguidance
        except ImportError as error:
            raise InvalidRequestError("structured output and tools need llguidance on the worker") from error

        limits = llguidance.LLParserLimits(verbose_errors=False)
        try:
            source = llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"cannot compile the {kind}: {error}") from error
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        # Some faults show only at the first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError(f"cannot compile the {kind}: {matcher.get_error()[:1000]}")
        return Grammar(matcher, self._vocabulary, trigger.encode())


class Guide:
    """One choice's way through a grammar. It catches up from the reply's ids, so replay needs nothing else."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, *, reasoning: bool) -> None:
        self._grammar = grammar
        self._pieces = tokenizer.text_bytes
        self._matcher: llguidance.LLMatcher | None = None
        # What the text must pass before the grammar applies.
        self._awaited = [text for text in (_END_OF_REASONING if reasoning else b"", grammar.trigger) if text]
        self._recent = b""
        self._seen = 0
        self._escaped = False

    @property
    def must_go_on(self) -> bool:
        """The reply is still free, but may not end before its constrained part."""
        return bool(self._awaited) and not self._grammar.trigger

    def allowed(self, tokens: Sequence[int], prompt_length: int) -> bytes | None:
        """A byte per token that is zero where the token may not come next, or None if any may."""
        for token in tokens[prompt_length + self._seen :]:
            self._seen += 1
            if self._awaited:
                self._watch(self._pieces[token])
            elif not self._escaped:
                self._started().consume_token(token)
        if self._awaited or self._escaped:
            return None
        matcher = self._started()
        mask = matcher.compute_logit_bias()
        if matcher.is_error():
            raise EngineError(f"the grammar failed: {matcher.get_error()[:1000]}")
        return mask[: len(self._pieces)]

    def _watch(self, piece: bytes) -> None:
        self._recent += piece
        while self._awaited and self._awaited[0] in self._recent:
            self._recent = self._recent.partition(self._awaited.pop(0))[2]
        if self._awaited:
            self._recent = self._recent[-len(self._awaited[0]) :]
        elif self._grammar.trigger:
            # The token that ends the trigger can run on, even to where the grammar cannot follow.
            rest = self._grammar.vocabulary.greedy_tokenize(self._recent.decode(errors="replace"))
            self._escaped = self._started().try_consume_tokens(rest) < len(rest)

    def _started(self) -> "llguidance.LLMatcher":
        if self._matcher is None:
            self._matcher = self._grammar.matcher.deep_copy()
        return self._matcher
