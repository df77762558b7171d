"""Guesses each sequence's next tokens, so that one trip down the route can yield several.

A guess is kept only where it equals the token that the model then draws, so the text does not depend on it.
A token is guessed only if its chance of being kept is worth the time that it adds to the step.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from petalgate_worker.engine.choice import Choice
from petalgate_worker.engine.draft_model import DraftModel
from petalgate_worker.engine.pace import Pace
from petalgate_worker.model.compute import Compute

_NGRAMS = (5, 3, 2)
# A guessed token also goes through the head and the sampler, which a token of prefill does not.
_GUESS_COST = 2
_MEMORY = 0.9


@dataclass
class _Odds:
    """The recent share of right guesses."""

    right: float
    tried: float

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def record(self, right: bool) -> None:
        self.right, self.tried = _MEMORY * self.right + right, _MEMORY * self.tried + 1


@dataclass
class _Guesser:
    # A character per token, so that `rfind` does the search.
    spelt: str = ""
    lookups: dict[int, _Odds] = field(
        default_factory=lambda: {5: _Odds(1.2, 2), 3: _Odds(0.6, 2), 2: _Odds(0.3, 2)}
    )
    # The last lookup's length and first token. It is checked even if it was not sent, which costs nothing.
    looked_up: tuple[int, int] | None = None
    drafted: Sequence[int] = ()


class Speculator:
    def __init__(self, max_tokens: int, model: DraftModel | None, compute: Compute) -> None:
        self._max_tokens = max_tokens
        self._model = model
        self._compute = compute
        self._guessers: WeakKeyDictionary[Choice, _Guesser] = WeakKeyDictionary()
        self._model_odds: WeakKeyDictionary[Choice, _Odds] = WeakKeyDictionary()
        self._draft_seconds = 0.0

    async def guess(self, choices: Sequence[Choice], pace: Pace) -> dict[Choice, list[int]]:
        """For the choices of one step, which have each just got their tokens."""
        step_seconds = pace.seconds(len(choices))
        # What a second is worth at present, in tokens.
        rate = len(choices) / step_seconds
        price = rate * _GUESS_COST * pace.token_seconds
        guesses: dict[Choice, list[int]] = {}
        wanted: dict[Choice, int] = {}
        for choice in choices:
            room = min(self._max_tokens, choice.limit - len(choice.tokens) - 1)
            if room <= 0 or choice.guided:
                continue
            guess, first, later = self._look_up(choice, room)
            count, gain = _worthwhile(first, later, price, len(guess))
            guesses[choice] = guess[:count]
            if self._model:
                chance = self._model_odds.setdefault(choice, _Odds(6, 8)).chance
                # One pass of the draft model serves the whole batch.
                count, model_gain = _worthwhile(
                    chance, chance, price + self._draft_seconds / step_seconds, room
                )
                if model_gain > gain:
                    wanted[choice] = count
        if self._model and wanted:
            drafts = await self._compute(self._draft, self._model, wanted)
            for choice, draft in drafts.items():
                self._guessers[choice].drafted = guesses[choice] = draft
        else:
            # One slow pass must not rule the model out for good.
            self._draft_seconds *= 0.99
        return guesses

    def forget(self, choice: Choice) -> None:
        if self._model and self._model_odds.pop(choice, None):
            self._compute(self._model.release, choice)

    def _draft(self, model: DraftModel, wanted: dict[Choice, int]) -> dict[Choice, list[int]]:
        ready = {choice: count for choice, count in wanted.items() if model.catch_up(choice)}
        started = time.perf_counter()
        drafts = model.draft(ready)
        if ready:
            seconds = (time.perf_counter() - started) / max(ready.values())
            self._draft_seconds += (seconds - self._draft_seconds) * (0.3 if self._draft_seconds else 1)
        return drafts

    def _look_up(self, choice: Choice, room: int) -> tuple[list[int], float, float]:
        """What followed the last time that the text ended like this, and the odds of its first and later tokens."""
        guesser = self._guessers.setdefault(choice, _Guesser())
        new = choice.tokens[len(guesser.spelt) :]
        if guesser.looked_up and new:
            guesser.lookups[guesser.looked_up[0]].record(guesser.looked_up[1] == new[0])
        # A wrong guess is the last new token, so nothing after it is counted.
        for guessed, drawn in zip(guesser.drafted, new, strict=False):
            self._model_odds[choice].record(guessed == drawn)
        guesser.spelt += "".join(map(chr, new))
        guesser.looked_up, guesser.drafted = None, ()
        for size in _NGRAMS:
            if (at := guesser.spelt.rfind(guesser.spelt[-size:], 0, -1)) >= 0:
                guess = choice.tokens[at + size : at + size + room]
                guesser.looked_up = size, guess[0]
                first = guesser.lookups[size].chance
                return guess, first, max(first, guesser.lookups[_NGRAMS[0]].chance)
        return [], 0, 0


def _worthwhile(first: float, later: float, price: float, room: int) -> tuple[int, float]:
    """How many tokens to guess, and the tokens that this should gain beyond their price."""
    count, gain, chance = 0, 0.0, first
    # As guesses pay off, a second becomes worth more, and so does the price.
    while count < room and chance > price * (1 + gain):
        count, gain, chance = count + 1, gain + chance - price, chance * later
    return count, gain
