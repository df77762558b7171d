"""From the states that come back from a route to tokens, logprobs and embeddings. Runs on the compute thread."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from petalgate_worker.engine.choice import Choice
from petalgate_worker.engine.draw import Draw
from petalgate_worker.engine.errors import EngineError
from petalgate_worker.engine.request import Score
from petalgate_worker.engine.sampler import Sampler
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead

# Bounds the logits that exist at once while a prompt is scored.
_SCORED_AT_ONCE = 64


class Reading(NamedTuple):
    """Some states of one choice, from `position` on, which begin at `line` of the step's states."""

    choice: Choice
    line: int
    position: int
    states: int
    draft: Sequence[int]


@dataclass
class Read:
    positions: range
    prompt_scores: list[Score] = field(default_factory=list)
    state_sum: NDArray[np.float32] | None = None
    tokens: list[Score] = field(default_factory=list)
    error: EngineError | None = None


class Readout:
    def __init__(self, ends: EmbeddingAndHead, vocab_size: int) -> None:
        self._ends = ends
        self._sampler = Sampler(vocab_size, ends.placement.device)

    @torch.inference_mode()
    def read(self, hidden: torch.Tensor, readings: list[Reading]) -> list[Read]:
        reads = []
        drawing: list[tuple[Reading, Read]] = []
        lines: list[int] = []
        draws: list[Draw] = []
        for reading in readings:
            choice, line, position, states, draft = reading
            reads.append(read := Read(range(position, position + states)))
            if choice.unread is not None:
                self._read_prompt(choice, hidden[line : line + states], read)
            if read.positions.stop - len(draft) == len(choice.tokens) < choice.limit:
                try:
                    draws += [choice.draw(draft[:count]) for count in range(len(draft) + 1)]
                except EngineError as error:
                    read.error = error
                    continue
                drawing += [(reading, read)] * (len(draft) + 1)
                lines += range(line + states - len(draft) - 1, line + states)
        if draws:
            wanted = [reading.choice.request.logprobs for reading, _ in drawing]
            scores = self._sample(hidden if len(lines) == len(hidden) else hidden[lines], draws, wanted)
            for (reading, read), score in zip(drawing, scores, strict=True):
                # A token counts as long as every guess before it was right.
                if not read.tokens or read.tokens[-1].token == reading.draft[len(read.tokens) - 1]:
                    read.tokens.append(score)
        return reads

    def _sample(self, hidden: torch.Tensor, draws: list[Draw], logprobs: list[int | None]) -> list[Score]:
        logits = self._ends.logits(hidden)
        scored = {row: top for row, top in enumerate(logprobs) if top is not None}
        # Before the sampler overwrites them.
        table = logits[list(scored)].log_softmax(-1) if scored else None
        tokens = self._sampler.sample(logits, draws).tolist()
        results = [Score(token, None) for token in tokens]
        if table is not None:
            found = _scores(table, [tokens[row] for row in scored], max(scored.values()))
            for (row, top), score in zip(scored.items(), found, strict=True):
                results[row] = score._replace(top=score.top[:top])
        return results

    def _read_prompt(self, choice: Choice, hidden: torch.Tensor, read: Read) -> None:
        if choice.request.embed_prompt:
            read.state_sum = self._ends.final_states(hidden).float().sum(0).cpu().numpy()
        if choice.request.score_prompt:
            following = choice.tokens[
                read.positions.start + 1 : min(read.positions.stop + 1, choice.prompt_length)
            ]
            for start in range(0, len(following), _SCORED_AT_ONCE):
                tokens = following[start : start + _SCORED_AT_ONCE]
                table = self._ends.logits(hidden[start : start + len(tokens)]).log_softmax(-1)
                read.prompt_scores += _scores(table, tokens, choice.request.logprobs or 0)


def _scores(table: torch.Tensor, tokens: Sequence[int], top: int) -> list[Score]:
    chosen = table.gather(1, torch.tensor(tokens, device=table.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in table.topk(min(top, table.shape[1])))
    return [
        Score(token, logprob, list(zip(best, logprobs, strict=True)))
        for token, logprob, best, logprobs in zip(tokens, chosen, ids, values, strict=True)
    ]
