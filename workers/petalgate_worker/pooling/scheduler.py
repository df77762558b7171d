"""Admits requests, and chooses the texts of each batch from all of them. It does no I/O."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from petalgate_common.rpc.limits import MAX_CHOICES
from petalgate_worker.errors import OverloadedError

# Batches are chosen from about this many texts. Later requests wait, unless their key has none there.
MAX_ACTIVE_TEXTS = MAX_CHOICES
# Active and waiting together. One key may have half of each.
MAX_TEXTS = 2**16
MAX_TOKENS = 2**26


class BatchLimits(NamedTuple):
    # Padding included. One longer text is a batch by itself.
    tokens: int
    # The most padding in a batch: about what a further batch would cost, in tokens.
    padding_tokens: int


@dataclass(eq=False)
class Job:
    """The texts of one request that are still to be batched."""

    # Requests with the same owner come from one API key.
    owner: str
    # The length of each text, by its index in the request.
    lengths: dict[int, int]
    admitted: bool = False
    _texts: list["Text"] = field(default_factory=list, init=False)


class Text(NamedTuple):
    length: int
    # Unique, so that a comparison never gets to the job.
    serial: int
    job: Job
    choice: int


class PoolingScheduler:
    """Keys take turns to have a text in the next batch, and texts of a like length from any request fill it."""

    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        # The admitted jobs that have texts left, by owner. The first owner has the next turn.
        self._running: dict[str, list[Job]] = {}
        self._turns: Counter[str] = Counter()
        self._waiting: list[Job] = []
        # Of the running jobs, sorted.
        self._texts: list[Text] = []
        self._serials = itertools.count()
        self._held_texts: Counter[str] = Counter()
        self._held_tokens: Counter[str] = Counter()

    @property
    def active(self) -> int:
        return len(self._texts)

    @property
    def waiting(self) -> int:
        return self._held_texts.total() - self.active

    def add(self, job: Job) -> None:
        """It waits until `admit` returns it."""
        texts, tokens = len(job.lengths), sum(job.lengths.values())
        bounds = (
            (self._held_texts, texts, MAX_TEXTS, "texts"),
            (self._held_tokens, tokens, MAX_TOKENS, "tokens"),
        )
        for held, count, most, unit in bounds:
            if held.total() + count > most or held[job.owner] + count > most // 2:
                raise OverloadedError(f"the worker holds at most {most} {unit}, and {most // 2} of one key")
        self._held_texts[job.owner] += texts
        self._held_tokens[job.owner] += tokens
        self._waiting.append(job)

    def admit(self) -> list[Job]:
        """In the order of arrival, so that a large request does not starve. Call it after any other change."""
        admitted, waiting, self._waiting = [], self._waiting, []
        for job in waiting:
            fits = not self._waiting and self.active + len(job.lengths) <= MAX_ACTIVE_TEXTS
            if job.lengths and not fits and job.owner in self._running:
                self._waiting.append(job)
                continue
            job.admitted = True
            admitted.append(job)
            job._texts = sorted(Text(n, next(self._serials), job, i) for i, n in job.lengths.items())
            if job.lengths:
                self._running.setdefault(job.owner, []).append(job)
            for text in job._texts:
                bisect.insort(self._texts, text)
        return admitted

    def remove(self, job: Job) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        elif job.lengths:
            self._texts = [text for text in self._texts if text.job is not job]
        self._release(job, list(job.lengths))

    def next_batch(self) -> list[Text]:
        if not self._texts:
            return []
        start = bisect.bisect_left(self._texts, self._next_turn())
        stop, padding = start + 1, 0
        while True:
            longest, rows = self._texts[stop - 1].length, stop - start
            # The padding that each neighbour would add, if it fits.
            choices = []
            if start and (rows + 1) * longest <= self._limits.tokens:
                choices.append((longest - self._texts[start - 1].length, start - 1, stop))
            if stop < len(self._texts) and (rows + 1) * self._texts[stop].length <= self._limits.tokens:
                choices.append((rows * (self._texts[stop].length - longest), start, stop + 1))
            if not choices or padding + min(choices)[0] > self._limits.padding_tokens:
                break
            added, start, stop = min(choices)
            padding += added
        batch = self._texts[start:stop]
        del self._texts[start:stop]
        for text in batch:
            self._release(text.job, [text.choice])
        return batch

    def _next_turn(self) -> Text:
        """An owner's turns alternate between its oldest request and its smallest, such as a search's query."""
        owner = next(iter(self._running))
        jobs = self._running[owner] = self._running.pop(owner)
        self._turns[owner] += 1
        job = jobs[0] if self._turns[owner] % 2 else min(jobs, key=lambda each: len(each.lengths))
        while job._texts[-1].choice not in job.lengths:
            job._texts.pop()
        return job._texts[-1]

    def _release(self, job: Job, choices: Sequence[int]) -> None:
        if not choices:
            return
        owner = job.owner
        self._held_tokens[owner] -= sum(job.lengths.pop(choice) for choice in choices)
        self._held_texts[owner] -= len(choices)
        if not self._held_texts[owner]:
            del self._held_texts[owner], self._held_tokens[owner]
        if job.admitted and not job.lengths:
            job._texts.clear()
            self._running[owner].remove(job)
            if not self._running[owner]:
                del self._running[owner], self._turns[owner]
