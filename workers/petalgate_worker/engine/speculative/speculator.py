"""Proposes draft tokens, by n-gram lookup or a draft model, so that one step can yield several tokens.

A draft token is accepted only if it equals the token that the model samples there, so drafts never change the
text. A token is drafted only if its chance of acceptance is worth the time that it adds to the step.
"""

import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from petalgate_worker.engine.scheduling.cost_model import StepCostModel
from petalgate_worker.engine.sequence import Sequence
from petalgate_worker.engine.speculative.draft_model import DraftModel
from petalgate_worker.model.compute import ComputeThread

# The n-gram sizes, longest first, each with the acceptance rate that is assumed at first.
_NGRAMS = {5: 0.6, 3: 0.3, 2: 0.15}
# In prefill tokens: a draft token also goes through the head and the sampler.
_DRAFT_TOKEN_COST = 2
_DECAY = 0.9


@dataclass
class _Acceptance:
    """A moving average. `weight` is the number of trials that `rate` stands for."""

    rate: float
    weight: float

    def record(self, accepted: bool) -> None:
        self.weight = _DECAY * self.weight + 1
        self.rate += (accepted - self.rate) / self.weight


class _DraftState:
    """One sequence's n-gram search, and its acceptance rates."""

    def __init__(self) -> None:
        # A character per token, so that `str.rfind` does the n-gram search.
        self.text = ""
        self.ngrams = {size: _Acceptance(rate, 2) for size, rate in _NGRAMS.items()}
        self.model = _Acceptance(0.75, 8)
        # The last lookup's n-gram size and first token. It is scored even if it was not sent, which is free.
        self.last_lookup: tuple[int, int] | None = None
        self.last_model_draft: list[int] = []

    def update(self, tokens: list[int]) -> None:
        """Scores the last drafts against the tokens that have been sampled since."""
        new = tokens[len(self.text) :]
        if self.last_lookup and new:
            self.ngrams[self.last_lookup[0]].record(self.last_lookup[1] == new[0])
        # The new tokens end at the first rejection, so no draft token after it is counted.
        for drafted, sampled in zip(self.last_model_draft, new, strict=False):
            self.model.record(drafted == sampled)
        self.text += "".join(map(chr, new))
        self.last_lookup, self.last_model_draft = None, []

    def look_up(self, tokens: list[int], room: int) -> tuple[list[int], float, float]:
        """What followed the last n-gram before, and the acceptance rates of its first and later tokens."""
        for size, acceptance in self.ngrams.items():
            if (at := self.text.rfind(self.text[-size:], 0, -1)) >= 0:
                draft = tokens[at + size : at + size + room]
                self.last_lookup = size, draft[0]
                return draft, acceptance.rate, max(acceptance.rate, self.ngrams[max(_NGRAMS)].rate)
        return [], 0, 0


class Speculator:
    """Owns the draft model and each sequence's acceptance rates. The engine calls it on the event loop."""

    def __init__(self, max_tokens: int, model: DraftModel | None, compute: ComputeThread) -> None:
        self._max_tokens = max_tokens
        self._model = model
        self._compute = compute
        self._states: WeakKeyDictionary[Sequence, _DraftState] = WeakKeyDictionary()
        self._draft_seconds = 0.0

    async def propose(self, batch: list[Sequence], cost_model: StepCostModel) -> dict[Sequence, list[int]]:
        """Drafts for the sequences of one step, which have each just got their tokens."""
        step_seconds = cost_model.seconds(len(batch))
        # Costs are in tokens: those that the batch would generate in the time that a draft token takes.
        cost = len(batch) / step_seconds * _DRAFT_TOKEN_COST * cost_model.token_seconds
        # One pass of the draft model serves the whole batch.
        model_cost = cost + self._draft_seconds / step_seconds
        drafts: dict[Sequence, list[int]] = {}
        model_counts: dict[Sequence, int] = {}
        for sequence in batch:
            room = min(self._max_tokens, sequence.limit - len(sequence.tokens) - 1)
            if room <= 0 or sequence.matcher:
                continue
            state = self._states[sequence] = self._states.get(sequence) or _DraftState()
            state.update(sequence.tokens)
            draft, first, later = state.look_up(sequence.tokens, room)
            count, gain = _best_length(first, later, cost, len(draft))
            drafts[sequence] = draft[:count]
            if self._model:
                count, model_gain = _best_length(state.model.rate, state.model.rate, model_cost, room)
                if model_gain > gain:
                    model_counts[sequence] = count
        if self._model and model_counts:
            for sequence, draft in (await self._compute(self._run_model, self._model, model_counts)).items():
                self._states[sequence].last_model_draft = drafts[sequence] = draft
        else:
            # One slow pass must not rule the draft model out for good.
            self._draft_seconds *= 0.99
        return drafts

    def release(self, sequence: Sequence) -> None:
        if self._model and sequence in self._states:
            self._compute(self._model.release, sequence)

    def _run_model(self, model: DraftModel, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        ready = {sequence: count for sequence, count in counts.items() if model.catch_up(sequence)}
        started = time.perf_counter()
        drafts = model.draft(ready)
        if ready:
            seconds = (time.perf_counter() - started) / max(ready.values())
            self._draft_seconds += (seconds - self._draft_seconds) * (0.3 if self._draft_seconds else 1)
        return drafts


def _best_length(first: float, later: float, cost: float, room: int) -> tuple[int, float]:
    """How many tokens to draft, given their acceptance rates, and the expected gain in tokens net of the cost."""
    count, gain, chance = 0, 0.0, first
    # Accepted drafts raise the tokens per second, so the time of each further one costs more tokens.
    while count < room and chance > cost * (1 + gain):
        count, gain, chance = count + 1, gain + chance - cost, chance * later
    return count, gain
