"""One sequence of a request: what it draws with, when it ends, and what it publishes."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from petalgate_worker.engine.draw import Draw
from petalgate_worker.engine.errors import InvalidRequestError
from petalgate_worker.engine.grammar import Grammar, Guide
from petalgate_worker.engine.lane import Sequence
from petalgate_worker.engine.request import Delta, Finish, Progress, Score
from petalgate_worker.engine.text import ReplyText
from petalgate_worker.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from petalgate_worker.engine.generation import Generation

# Orders the choices of one request, so that the first can take the others' KV memory and finish.
_CHOICE_LAG_SECONDS = 1e-6


class Choice(Sequence):
    def __init__(
        self, generation: "Generation", index: int, tokenizer: Tokenizer, grammar: Grammar | None
    ) -> None:
        self.request = request = generation.request
        prompt = request.prompts[index // request.n]
        self.prompt_length = len(prompt.token_ids)
        arrived = request.arrived + index * _CHOICE_LAG_SECONDS
        super().__init__(
            list(prompt.token_ids), self.prompt_length + prompt.max_tokens, arrived, request.cache_salt
        )
        self.generation = generation
        self.index = index
        self.finished = False
        # A stop string that spells a control token would never be found in the text.
        spelt = {tokenizer.silent_ids[text] for text in request.stop if text in tokenizer.silent_ids}
        self.end_ids = request.stop_token_ids.union(spelt, () if request.ignore_eos else tokenizer.end_ids)
        self._model_end_ids = tokenizer.end_ids
        self._pieces = tokenizer.text_bytes
        self._text = ReplyText(request.stop)
        self._already_sent = 0
        self._guide = grammar and Guide(grammar, tokenizer, prompt.token_ids)
        self._prompt_scores = [Score(self.tokens[0], None)] if request.score_prompt else []
        self._state_sum: NDArray[np.float32] | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def guided(self) -> bool:
        return self._guide is not None

    def draw(self, guessed: Collection[int] = ()) -> Draw:
        """For the token after the guessed ones. Runs on the compute thread, since a grammar's mask takes time."""
        request, guide, position = self.request, self._guide, self.generated + len(guessed)
        allowed = guide.allowed(self.tokens) if guide else None
        must_go_on = position < request.min_tokens or (guide and guide.gate.must_go_on)
        history = [*self.tokens, *guessed] if request.sampling.penalises else ()
        banned = tuple(self.end_ids) if must_go_on else ()
        return Draw(request.sampling, self.index % request.n, position, history, banned, allowed)

    def replay(self, progress: Progress) -> None:
        """Comes to the state that the last worker had after these tokens."""
        self._already_sent = progress.text_offset
        for token in progress.token_ids:
            if self.finished:
                raise InvalidRequestError(f"the resumed tokens of choice {self.index} go on past its end")
            self.tokens.append(token)
            text, finish = self._read_last_token()
            if not progress.finished and (text or finish):
                self.generation.publish(Delta(self.index, [], text, finish))
        self.finished |= progress.finished
        if (self.request.score_prompt or self.request.embed_prompt) and not (
            progress.prompt_read or self.generated
        ):
            self.unread = 0
        else:
            self._finish_if_no_reply_is_wanted()

    def read_prompt(
        self, positions: range, scores: list[Score], state_sum: NDArray[np.float32] | None
    ) -> None:
        self.unread = positions.stop
        self._prompt_scores += scores
        if state_sum is not None:
            self._state_sum = state_sum if self._state_sum is None else self._state_sum + state_sum
        if self.unread >= self.prompt_length:
            self.unread = None
            total = self._state_sum
            embedding = [] if total is None else (total / max(float(np.linalg.norm(total)), 1e-12)).tolist()
            self.generation.publish(
                Delta(self.index, prompt_logprobs=self._prompt_scores, embedding=embedding)
            )
            self._finish_if_no_reply_is_wanted()

    def publish_last_token(self, score: Score) -> None:
        logprobs = [] if self.request.logprobs is None else [score]
        cached = self.cached if self.generated == 1 else 0
        self.generation.publish(
            Delta(self.index, [score.token], *self._read_last_token(), logprobs, cached_tokens=cached)
        )

    def _finish_if_no_reply_is_wanted(self) -> None:
        if not self.finished and len(self.tokens) == self.limit:
            self.finished = True
            self.generation.publish(Delta(self.index, finish=Finish.LENGTH))

    def _read_last_token(self) -> tuple[str, Finish | None]:
        token = self.tokens[-1]
        if self._guide:
            self._guide.gate.push(self._pieces[token])
        uncut = bool(self._guide and self._guide.uncut)
        ended, full = (
            token in (self._model_end_ids if uncut else self.end_ids),
            len(self.tokens) >= self.limit,
        )
        piece = b"" if ended else self._pieces[token]
        text = self._text.push(
            piece, last=ended or full, may_stop=not uncut and self.generated > self.request.min_tokens
        )
        finish = Finish.STOP if ended or self._text.stopped else Finish.LENGTH if full else None
        self.finished = finish is not None
        skipped = min(self._already_sent, len(text))
        self._already_sent -= skipped
        return text[skipped:], finish
