"""A small model, held whole in the worker, that drafts tokens for the target model."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from petalgate_common.errors import StartupError
from petalgate_worker.engine.sampling.sampler import Sampler
from petalgate_worker.engine.sequence import Sequence
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.footprint import MAX_DRAFT_KV_TOKENS
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from petalgate_worker.tokenization.tokenizer import Tokenizer

# A long prompt is prefilled a chunk per step, so that it holds up no other sequence for long.
_CHUNK_TOKENS = 256


@dataclass
class _Cache:
    id: int
    # How many of the sequence's own tokens are in the KV cache, and the draft tokens that follow them there.
    length: int = 0
    draft: list[int] = field(default_factory=list)


class DraftModel:
    """Owns the draft model's weights and KV cache. Runs on the compute thread."""

    def __init__(
        self,
        architecture: Architecture,
        placement: Placement,
        tokenizer: Tokenizer,
        kv_tokens: int = MAX_DRAFT_KV_TOKENS,
    ) -> None:
        checkpoint, blocks = architecture.checkpoint, range(architecture.num_blocks)
        own, target = Tokenizer(checkpoint, architecture.vocab_size).token_bytes, tokenizer.token_bytes
        # Models of one family pad their vocabularies to different sizes.
        if any(mine and theirs and mine != theirs for mine, theirs in zip(own, target, strict=False)):
            raise StartupError(f"--draft-model {checkpoint.name} has another tokenizer; choose a sibling")
        self._vocab_size = min(len(own), len(target))
        self._padding = len(target) - self._vocab_size
        self._model = EmbeddingAndHead(architecture, placement)
        layout = architecture.cache_layout(blocks, placement.dtype, placement.kv_dtype, _CHUNK_TOKENS)
        kv_bytes = max(kv_tokens * layout.token_bytes(MAX_DRAFT_KV_TOKENS), layout.bytes_for(PAGE_TOKENS))
        self._runner = ModelRunner(architecture, blocks, placement, kv_bytes, _CHUNK_TOKENS)
        lengths = (architecture.context_length, *architecture.kv_reset_lengths)
        self._max_length = min(self._runner.capacity_tokens, *lengths)
        self._sampler = Sampler(len(target), placement.device)
        self._caches: dict[Sequence, _Cache] = {}
        self._ids = itertools.count()

    def catch_up(self, sequence: Sequence) -> bool:
        """Prefills one chunk if need be. Returns whether the KV cache is close enough to the end to draft."""
        if sequence.finished or len(sequence.tokens) >= self._max_length:
            return False
        cache = self._caches.setdefault(sequence, _Cache(next(self._ids)))
        for drafted, sampled in zip(cache.draft, sequence.tokens[cache.length : -1], strict=False):
            if drafted != sampled:
                break
            cache.length += 1
        cache.draft = []
        if len(chunk := sequence.tokens[cache.length : -1][:_CHUNK_TOKENS]) > 1:
            if not self._step({sequence: chunk}, outputs=0)[0]:
                return False
            cache.length += len(chunk)
        return cache.length >= len(sequence.tokens) - 2

    @torch.inference_mode()
    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Samples with the target model's noise, so the two agree far more often than independent samples."""
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        inputs = {sequence: sequence.tokens[self._caches[sequence].length :] for sequence in counts}
        while inputs:
            done, hidden = self._step(inputs, outputs=1)
            if not done:
                break
            logits = self._model.logits(hidden)[:, : self._vocab_size]
            logits = torch.nn.functional.pad(logits, (0, self._padding), value=-torch.inf).contiguous()
            tokens = self._sampler.sample(logits, [each.sampling_metadata(drafts[each]) for each in done])
            inputs = {}
            for sequence, token in zip(done, tokens.tolist(), strict=True):
                cache, draft = self._caches[sequence], drafts[sequence]
                cache.length, cache.draft = len(sequence.tokens), list(draft)
                draft.append(token)
                if len(draft) < counts[sequence] and token not in sequence.stop_ids:
                    inputs[sequence] = [token]
        return drafts

    def release(self, sequence: Sequence) -> None:
        if cache := self._caches.pop(sequence, None):
            self._runner.release(0, [cache.id])

    def _step(self, inputs: dict[Sequence, list[int]], outputs: int) -> tuple[list[Sequence], torch.Tensor]:
        rows = []
        for sequence, tokens in inputs.items():
            cache = self._caches[sequence]
            start = cache.length + len(cache.draft)
            # `reserve` tells the cache where the draft begins, so that it can be rewound to there.
            rows.append(
                Row(cache.id, start, len(tokens), outputs, None, len(sequence.tokens), sequence.arrived)
            )
        ids = [token if token < self._vocab_size else 0 for tokens in inputs.values() for token in tokens]
        step = StepInput(0, rows, self._model.embed(ids, rows))
        answers, hidden = self._runner.run([step], self._runner.span)[0]
        done = [each for each, answer in zip(inputs, answers, strict=True) if answer.outcome is Outcome.DONE]
        for sequence in inputs.keys() - done:
            self.release(sequence)
        return done, hidden
