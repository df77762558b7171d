"""A small model, whole in the worker, that drafts tokens for the large one. Runs on the compute thread."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from petalgate_proto.process import StartupError
from petalgate_worker.engine.choice import Choice
from petalgate_worker.engine.sampler import Sampler
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.footprint import MAX_DRAFT_KV_TOKENS
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import Job, ModelRunner

KV_TOKENS = MAX_DRAFT_KV_TOKENS
# A long prompt is read a piece per step, so that it holds up no other sequence for long.
_CATCH_UP_TOKENS = 256


@dataclass
class _Cache:
    id: int
    # How many of the choice's own tokens are cached, and the guesses that follow them there.
    length: int = 0
    guessed: list[int] = field(default_factory=list)


class DraftModel:
    def __init__(
        self,
        architecture: Architecture,
        placement: Placement,
        tokenizer: Tokenizer,
        kv_tokens: int = KV_TOKENS,
    ) -> None:
        own = Tokenizer(architecture.checkpoint, architecture.vocab_size).bytes
        # Models of one family pad their vocabularies to different sizes.
        if any(
            mine and theirs and mine != theirs for mine, theirs in zip(own, tokenizer.bytes, strict=False)
        ):
            raise StartupError(
                f"--draft-model {architecture.checkpoint.name} has another tokenizer; choose a sibling"
            )
        span = range(architecture.num_blocks)
        self._vocab_size = min(len(own), len(tokenizer.bytes))
        self._target_vocab_size = len(tokenizer.bytes)
        self._window = architecture.table_switch or architecture.window
        self._ends = EmbeddingAndHead(architecture, placement)
        self._blocks = ModelRunner(
            architecture,
            span,
            placement,
            kv_tokens * architecture.kv_bytes_per_token(len(span), placement.dtype, placement.kv_dtype),
        )
        self._sampler = Sampler(len(tokenizer.bytes), placement.device)
        self._caches: dict[Choice, _Cache] = {}
        self._ids = itertools.count()

    def catch_up(self, choice: Choice) -> bool:
        """Whether the cache is now close enough to the choice's end to draft."""
        if choice.finished or len(choice.tokens) >= min(self._window, self._blocks.capacity_tokens):
            return False
        cache = self._caches.setdefault(choice, _Cache(next(self._ids)))
        for guessed, drawn in zip(cache.guessed, choice.tokens[cache.length : -1], strict=False):
            if guessed != drawn:
                break
            cache.length += 1
        cache.guessed = []
        if len(behind := choice.tokens[cache.length : -1]) > 1:
            piece = behind[:_CATCH_UP_TOKENS]
            if not self._step({choice: piece}, outputs=0)[0]:
                return False
            cache.length += len(piece)
        return cache.length >= len(choice.tokens) - 2

    @torch.inference_mode()
    def draft(self, counts: Mapping[Choice, int]) -> dict[Choice, list[int]]:
        """Draws with the large model's own noise, so that they agree far more often than two samples would."""
        drafts: dict[Choice, list[int]] = {choice: [] for choice in counts}
        inputs = {choice: choice.tokens[self._caches[choice].length :] for choice in counts}
        while inputs:
            done, hidden = self._step(inputs, outputs=1)
            if not done:
                break
            logits = self._ends.logits(hidden)[:, : self._vocab_size]
            logits = torch.nn.functional.pad(
                logits, (0, self._target_vocab_size - self._vocab_size), value=-torch.inf
            )
            tokens = self._sampler.sample(
                logits.contiguous(), [choice.draw(drafts[choice]) for choice in done]
            ).tolist()
            for choice, token in zip(done, tokens, strict=True):
                self._caches[choice].length = len(choice.tokens)
                self._caches[choice].guessed = list(drafts[choice])
                drafts[choice].append(token)
            inputs = {
                c: drafts[c][-1:]
                for c in done
                if len(drafts[c]) < counts[c] and drafts[c][-1] not in c.end_ids
            }
        return drafts

    def release(self, choice: Choice) -> None:
        if cache := self._caches.pop(choice, None):
            self._blocks.release(0, [cache.id])

    def _step(self, inputs: Mapping[Choice, list[int]], outputs: int) -> tuple[list[Choice], torch.Tensor]:
        rows = []
        for choice, tokens in inputs.items():
            cache = self._caches[choice]
            rows.append(
                Row(cache.id, cache.length + len(cache.guessed), len(tokens), outputs, arrived=choice.arrived)
            )
        ids = [token if token < self._vocab_size else 0 for tokens in inputs.values() for token in tokens]
        ((answers, hidden),) = self._blocks.run([Job(0, rows, self._ends.embed(ids))], self._blocks.span)
        done = [
            choice for choice, answer in zip(inputs, answers, strict=True) if answer.outcome is Outcome.DONE
        ]
        for choice in inputs.keys() - done:
            self.release(choice)
        return done, hidden
