"""One sequence of a request: how it is sampled, when it stops, and what it sends to the client."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from petalgate_worker.engine.output_collector import RequestOutputCollector
from petalgate_worker.engine.request import Delta, FinishReason, ResumeState, TokenLogprob
from petalgate_worker.engine.sampling.metadata import SamplingMetadata
from petalgate_worker.engine.sampling.token_counts import TokenCounter
from petalgate_worker.engine.scheduling.batcher import SequenceState
from petalgate_worker.engine.structured.grammar import Grammar, GrammarMatcher
from petalgate_worker.errors import InvalidRequestError
from petalgate_worker.tokenization.detokenizer import IncrementalDetokenizer
from petalgate_worker.tokenization.tokenizer import Tokenizer

# Orders the sequences of one request by age, so that the first can preempt the others and finish.
_ARRIVAL_GAP_SECONDS = 1e-6


class Sequence(SequenceState):
    """One choice of the API. Owns its detokenizer and grammar matcher, and is changed on the event loop."""

    def __init__(
        self, collector: RequestOutputCollector, index: int, tokenizer: Tokenizer, grammar: Grammar | None
    ) -> None:
        self.request = request = collector.request
        prompt = request.prompts[index // request.n]
        self.prompt_length = len(prompt.token_ids)
        limit = self.prompt_length + prompt.max_tokens
        arrived = request.arrived + index * _ARRIVAL_GAP_SECONDS
        super().__init__(list(prompt.token_ids), limit, arrived, request.cache_salt)
        self.collector = self.request_key = collector
        self.index = index
        self.finished = False
        self.view = view = tokenizer.view(request.own_markers)
        # Special tokens add no text, so a stop string that spells one must stop by its id.
        special = {view.silent_ids[text] for text in request.stop if text in view.silent_ids}
        self.stop_ids = request.stop_token_ids.union(special, () if request.ignore_eos else tokenizer.eos_ids)
        self._tokenizer = tokenizer
        self._counter = TokenCounter(self.prompt_length)
        self._detokenizer = IncrementalDetokenizer(request.stop)
        # Characters that the client already has from the previous worker.
        self._already_sent = 0
        self.matcher = grammar and GrammarMatcher(grammar, tokenizer, prompt.token_ids, request.own_markers)
        self._prompt_logprobs = [TokenLogprob(self.tokens[0], None)] if request.score_prompt else []
        self._state_sum: NDArray[np.float32] | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def stop_string(self) -> str:
        """The request's stop string that ended the sequence, if one did."""
        special = (text for text in self.request.stop if self.view.silent_ids.get(text) == self.tokens[-1])
        return self._detokenizer.stop_string or (next(special, "") if self.generated else "")

    def sampling_metadata(self, draft: Collection[int] = ()) -> SamplingMetadata:
        """For the token after `draft`. Runs on the compute thread, since a grammar's mask takes time."""
        request, matcher, position = self.request, self.matcher, self.generated + len(draft)
        allowed = matcher.allowed(self.tokens) if matcher else None
        must_go_on = position < request.min_tokens or (matcher and matcher.trigger.must_go_on)
        history = self._counter.history(self.tokens, draft) if request.sampling.penalises else ()
        banned = tuple(self.stop_ids) if must_go_on else ()
        choice = self.index if request.independent_prompts else self.index % request.n
        return SamplingMetadata(request.sampling, choice, position, history, banned, allowed)

    def restore_progress(self, progress: ResumeState) -> None:
        """Restores the state that the previous worker had after these tokens. A new request has none."""
        self._already_sent = progress.text_offset
        for token in progress.token_ids:
            if self.finished:
                raise InvalidRequestError(f"the resumed tokens of choice {self.index} go on past its end")
            self.append(token)
            text, finish = self._detokenize_last_token()
            if not progress.finished and (text or finish):
                self.collector.publish(Delta(self.index, [], text, finish))
        self.finished |= progress.finished
        wants_prompt_outputs = self.request.score_prompt or self.request.embed_prompt
        if wants_prompt_outputs and not (progress.prompt_read or self.generated):
            self.next_prompt_output = 0
        else:
            self._finish_if_prompt_only()

    def add_prompt_outputs(
        self, positions: range, logprobs: list[TokenLogprob], state_sum: NDArray[np.float32] | None
    ) -> None:
        """Takes one prefill chunk's part of the prompt's logprobs and embedding, and publishes after the last."""
        self.next_prompt_output = positions.stop
        self._prompt_logprobs += logprobs
        if state_sum is not None:
            self._state_sum = state_sum if self._state_sum is None else self._state_sum + state_sum
        if positions.stop >= self.prompt_length:
            self.next_prompt_output = None
            total = self._state_sum
            vector = [] if total is None else (total / max(float(np.linalg.norm(total)), 1e-12)).tolist()
            self.collector.publish(Delta(self.index, prompt_logprobs=self._prompt_logprobs, embedding=vector))
            self._finish_if_prompt_only()

    def publish_last_token(self, score: TokenLogprob) -> None:
        logprobs = [] if self.request.logprobs is None else [score]
        cached = self.cached_tokens if self.generated == 1 else 0
        text, finish = self._detokenize_last_token()
        self.collector.publish(Delta(self.index, [score.token], text, finish, logprobs, cached_tokens=cached))

    def _finish_if_prompt_only(self) -> None:
        if not self.finished and len(self.tokens) == self.limit:
            self.finished = True
            self.collector.publish(Delta(self.index, finish=FinishReason.LENGTH))

    def _detokenize_last_token(self) -> tuple[str, FinishReason | None]:
        """The text that the last token releases, after checking every stop condition."""
        token, tokenizer = self.tokens[-1], self._tokenizer
        if self.matcher:
            self.matcher.trigger.push(self.view.text_bytes[token])
        uncut = bool(self.matcher and self.matcher.uncut)
        stopped = token in (tokenizer.eos_ids if uncut else self.stop_ids)
        full = len(self.tokens) >= self.limit
        piece = b"" if stopped else self.view.text_bytes[token]
        may_stop = not uncut and self.generated > self.request.min_tokens
        text = self._detokenizer.push(piece, last=stopped or full, may_stop=may_stop)
        stopped |= self._detokenizer.stopped
        finish = FinishReason.STOP if stopped else FinishReason.LENGTH if full else None
        self.finished = finish is not None
        skipped = min(self._already_sent, len(text))
        self._already_sent -= skipped
        return text[skipped:], finish
