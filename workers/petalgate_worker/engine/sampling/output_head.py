"""From the hidden states that come back from a route to tokens, logprobs and embeddings."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from petalgate_worker.engine.request import TokenLogprob
from petalgate_worker.engine.sampling.metadata import SamplingMetadata
from petalgate_worker.engine.sampling.sampler import Sampler
from petalgate_worker.engine.sequence import Sequence
from petalgate_worker.errors import EngineError
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.gpu.transfer import download, take_rows, to_device

# Bounds the rows of logits that exist at once for prompt logprobs.
_PROMPT_LOGITS_ROWS = 64
_OVERFLOW = "the request comes to NaN or infinity in the model's head; give the worker a wider --dtype"


class HeadInput(NamedTuple):
    """A sequence's hidden states from `position` on: `states` rows of the step's tensor, from `offset`."""

    sequence: Sequence
    offset: int
    position: int
    states: int
    draft: list[int]


@dataclass
class HeadOutput:
    positions: range
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    state_sum: NDArray[np.float32] | None = None
    # The accepted draft tokens, and one more.
    tokens: list[TokenLogprob] = field(default_factory=list)
    error: EngineError | None = None


class OutputHead:
    """Runs the LM head and the sampler, which it owns, once for a whole step. Runs on the compute thread."""

    def __init__(self, embedding_and_head: EmbeddingAndHead, vocab_size: int) -> None:
        self._model = embedding_and_head
        self._sampler = Sampler(vocab_size, embedding_and_head.placement.device)

    @torch.inference_mode()
    def run(self, hidden: torch.Tensor, inputs: list[HeadInput]) -> list[HeadOutput]:
        outputs = []
        # For each row of `hidden` that is sampled from: its sequence, its output, and the draft tokens before it.
        owners: dict[int, tuple[Sequence, HeadOutput, list[int]]] = {}
        metadata: list[SamplingMetadata] = []
        for sequence, offset, position, states, draft in inputs:
            end = offset + states
            outputs.append(output := HeadOutput(range(position, position + states)))
            try:
                if sequence.next_prompt_output is not None:
                    self._add_prompt_outputs(sequence, hidden[offset:end], output)
                if output.positions.stop - len(draft) == len(sequence.tokens) < sequence.limit:
                    prefixes = [draft[:count] for count in range(len(draft) + 1)]
                    metadata += [sequence.sampling_metadata(drafted) for drafted in prefixes]
                    for row, drafted in enumerate(prefixes, end - len(prefixes)):
                        owners[row] = sequence, output, drafted
            except EngineError as error:
                output.error = error
        if owners:
            logprobs = [sequence.request.logprobs for sequence, _, _ in owners.values()]
            rows = hidden if len(owners) == len(hidden) else take_rows(hidden, list(owners))
            tokens = self._sample(rows, metadata, logprobs)
            for (_, output, drafted), token in zip(owners.values(), tokens, strict=True):
                # A sampled token counts only if every draft token before it was sampled too.
                if [each.token for each in output.tokens] != drafted:
                    continue
                if token is not None:
                    output.tokens.append(token)
                # The reply may end at a draft token. If it goes on, its next step meets this overflow again.
                elif not drafted:
                    output.error = EngineError(_OVERFLOW)
        return outputs

    def _sample(
        self, hidden: torch.Tensor, metadata: list[SamplingMetadata], top_logprobs: list[int | None]
    ) -> list[TokenLogprob | None]:
        """None for a row whose logits overflow."""
        logits = self._model.logits(hidden)
        sound = _sound_rows(logits)
        wanted = {row: top for row, top in enumerate(top_logprobs) if top is not None}
        # Before the sampler overwrites the logits.
        logprobs = take_rows(logits, list(wanted)).log_softmax(-1) if wanted else None
        tokens, finite = download(torch.stack((self._sampler.sample(logits, metadata), sound))).tolist()
        results = [TokenLogprob(token, None) for token in tokens]
        if logprobs is not None:
            found = _gather_logprobs(logprobs, [tokens[row] for row in wanted], max(wanted.values()))
            for (row, top), result in zip(wanted.items(), found, strict=True):
                results[row] = result._replace(top=result.top[:top])
        return [result if ok else None for result, ok in zip(results, finite, strict=True)]

    def _add_prompt_outputs(self, sequence: Sequence, hidden: torch.Tensor, output: HeadOutput) -> None:
        request, positions = sequence.request, output.positions
        if request.embed_prompt:
            output.state_sum = self._model.final_states(hidden).float().sum(0).cpu().numpy()
            if not np.isfinite(output.state_sum).all():
                raise EngineError(_OVERFLOW)
        if request.score_prompt:
            following = sequence.tokens[positions.start + 1 : min(positions.stop + 1, sequence.prompt_length)]
            for start in range(0, len(following), _PROMPT_LOGITS_ROWS):
                tokens = following[start : start + _PROMPT_LOGITS_ROWS]
                logits = self._model.logits(hidden[start : start + len(tokens)])
                if not _sound_rows(logits).all():
                    raise EngineError(_OVERFLOW)
                logprobs = logits.log_softmax(-1)
                output.prompt_logprobs += _gather_logprobs(logprobs, tokens, request.logprobs or 0)


def _sound_rows(logits: torch.Tensor) -> torch.Tensor:
    """Whether each row has a softmax. A NaN becomes the maximum; minus infinity is a probability of zero."""
    return logits.amax(dim=-1).isfinite()


def _gather_logprobs(logprobs: torch.Tensor, tokens: list[int], top: int) -> list[TokenLogprob]:
    chosen = logprobs.gather(1, to_device(np.array(tokens), logprobs.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(top, logprobs.shape[1])))
    tops = [list(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
    return list(map(TokenLogprob, tokens, chosen, tops))
