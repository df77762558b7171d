"""Structured output: token masks from a JSON schema, a regex or a grammar, with llguidance."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from petalgate_common.rpc.limits import MAX_GRAMMAR_CHARACTERS
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.structured.trigger import GrammarTrigger
from petalgate_worker.errors import InvalidRequestError
from petalgate_worker.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

_CACHE_SIZE = 32
# Masks are computed on the compute thread and hold up the batch, so each request has a budget of time.
_BURST_SECONDS = 1.0
_SECONDS_PER_TOKEN = 0.01


@dataclass
class Grammar:
    """A request's compiled constraint, and what is left of its budget for masks."""

    constraint: pb.Constraint
    # In its initial state. Each sequence advances a copy.
    matcher: "llguidance.LLMatcher"
    vocabulary: "llguidance.LLTokenizer"
    seconds_left: float = _BURST_SECONDS
    # Copies of a matcher share their lexer, so one that has failed must not stay cached.
    on_error: Callable[[], None] = lambda: None


class GrammarCompiler:
    """Compiles and caches constraints on its own thread. llguidance releases the GIL, so decoding goes on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._cached = functools.lru_cache(_CACHE_SIZE)(self._compile)
        self._vocabulary: llguidance.LLTokenizer | None = None
        # Built at start, since this call holds the GIL. Without it a worker still serves other requests.
        try:
            from llguidance import LLTokenizer

            eos_ids = sorted(tokenizer.eos_ids) or None
            self._vocabulary = LLTokenizer(tokenizer.to_json(), tokenizer.id_count, eos_ids)
        except (ImportError, ValueError) as error:
            self._unavailable = f"this worker cannot constrain replies: {error}"

    async def compile(self, constraint: pb.Constraint) -> Grammar:
        if self._vocabulary is None:
            raise InvalidRequestError(self._unavailable)
        kind = constraint.WhichOneof("kind")
        text = getattr(constraint, kind) if kind else ""
        if kind is None or max(len(text), len(constraint.fallback_grammar)) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(
                f"a constraint is a schema, regex or grammar of up to {MAX_GRAMMAR_CHARACTERS} characters"
            )
        compile_ = functools.partial(asyncio.get_running_loop().run_in_executor, self._thread, self._cached)
        try:
            matcher = await compile_(kind, text)
        except InvalidRequestError:
            if not constraint.fallback_grammar:
                raise
            matcher = await compile_("grammar", constraint.fallback_grammar)
        return Grammar(constraint, matcher, self._vocabulary, on_error=self._forget)

    def _forget(self) -> None:
        self._cached.cache_clear()

    def _compile(self, kind: str, text: str) -> "llguidance.LLMatcher":
        import llguidance

        assert self._vocabulary
        try:
            source = llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"cannot compile the {kind}: {error}") from error
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        # Some faults show only at the first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError(f"cannot compile the {kind}: {matcher.get_error()[:1000]}")
        return matcher


class GrammarMatcher:
    """One sequence's place in a grammar. It catches up from the token ids, so resuming needs nothing else."""

    def __init__(
        self, grammar: Grammar, tokenizer: Tokenizer, prompt: Sequence[int], own_markers: bool = False
    ) -> None:
        may_reason, trigger = grammar.constraint.after_reasoning, grammar.constraint.trigger.encode()
        view = tokenizer.view(own_markers)
        reasoning = may_reason and view.opens_reasoning(prompt)
        self.trigger = GrammarTrigger(
            trigger, may_reason=may_reason, reasoning=reasoning, markers=view.reasoning
        )
        self._grammar = grammar
        self._vocab_size = len(tokenizer.token_bytes)
        self._think = view.reasoning_token
        self._prompt_length = len(prompt)
        self._matcher: llguidance.LLMatcher | None = None
        self._consumed = 0
        self._escaped = False

    @property
    def uncut(self) -> bool:
        """Whether the request's stop strings and stop tokens are suspended, as within a tool call."""
        constrained = self.trigger.opened_after is not None or self.trigger.must_go_on
        return self._grammar.constraint.uncut and constrained

    def allowed(self, tokens: Sequence[int]) -> bytes | None:
        """A byte per token that is zero where the token may not come next, or None if any may."""
        if self.trigger.opened_after is None or self._escaped:
            return None
        started, grammar = time.thread_time(), self._grammar
        if self._matcher is None:
            self._matcher = grammar.matcher.deep_copy()
            # The token that ends the trigger can run on, even to where the grammar cannot follow.
            rest = grammar.vocabulary.greedy_tokenize(self.trigger.overrun.decode(errors="replace"))
            self._escaped = self._matcher.try_consume_tokens(rest) < len(rest)
            if self._escaped:
                return None
        new = tokens[self._prompt_length + self.trigger.opened_after + self._consumed :]
        self._consumed += len(new)
        self._matcher.consume_tokens(list(new))
        bias = self._matcher.compute_logit_bias()
        mask = bytearray(bias[: self._vocab_size])
        if self._matcher.is_error():
            grammar.on_error()
            raise InvalidRequestError(f"the grammar failed: {self._matcher.get_error()[:1000]}")
        if (unknown := bias[self._vocab_size :].lstrip(b"\0")) and not any(mask):
            raise InvalidRequestError(
                f"the grammar needs token id {len(bias) - len(unknown)}, which is out of range; "
                f"the model has {self._vocab_size} tokens"
            )
        budget = min(grammar.seconds_left + _SECONDS_PER_TOKEN * max(len(new), 1), _BURST_SECONDS)
        grammar.seconds_left = budget - (time.thread_time() - started)
        if grammar.seconds_left < 0:
            raise InvalidRequestError(
                f"the grammar takes over {_SECONDS_PER_TOKEN:g} s a token; make it less ambiguous"
            )
        if self.trigger.may_begin_reasoning and self._think is not None:
            mask[self._think] = 1
        return bytes(mask)
