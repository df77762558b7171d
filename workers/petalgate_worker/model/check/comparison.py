"""Runs one block of each kind of a shrunk model, with random weights, by our runner and by plain transformers."""

import contextlib
import itertools
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn

from petalgate_worker.model.check.shrink import VOCAB_SIZE, WINDOW, shrink
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.model_config import read_config
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from petalgate_worker.model.tracing.skeleton import build_meta_model, set_tensor, stored_tensors
from petalgate_worker.model.tracing.traced_model import TracedModel

# As a share of the largest logit. Float32 rounding gives about 1e-6.
_TOLERANCE = 3e-4
_MAX_WEIGHTS = 300_000_000
# Two sequences share three steps, which end at these lengths. Each outgrows a page, and the first any window.
_STEPS = ((WINDOW + 6, 5), (2 * WINDOW + 6, 6), (2 * WINDOW + 7, WINDOW - 1))
_PLACEMENT = Placement(torch.device("cpu"), torch.float32)
_OTHER_LOGITS = (
    "a small random copy of it gives other logits than in transformers when sequences share a step: "
    "it mixes tokens or reads positions in a way that Petalgate does not know"
)


class _UncheckableError(Exception):
    """Plain transformers cannot run the shrunk config."""


class Verdict(NamedTuple):
    # None if the logits are equal.
    refusal: str | None
    # False after an exception, whose cause may be the machine's, such as a full disk or too little memory.
    conclusive: bool = True


def compare_with_transformers(architecture: TracedModel) -> Verdict:
    config = json.loads(architecture.config.to_json_string(use_diff=False))
    # These two describe the files, and plain transformers would not apply the second.
    for key in ("quantization_config", "rope_frequency_divisors"):
        config.pop(key, None)
    causes = []
    for keep_heads in (False, True):
        try:
            shrunk = shrink(config, keep_heads=keep_heads)
            # A near-tie in a router can send a token to another expert, so a failure is tried once more.
            passed = any(_difference(architecture, shrunk, seed) <= _TOLERANCE for seed in (0, 1))
        except _UncheckableError as cause:
            causes.append(str(cause))
            continue
        except (OSError, MemoryError):
            raise
        except Exception as cause:
            reason = f"its layers fail on a packed step ({type(cause).__name__}: {cause!s:.200})"
            return Verdict(reason, conclusive=False)
        return Verdict(None if passed else _OTHER_LOGITS)
    reason = f"it cannot be checked, since a small copy of it does not run in transformers ({causes[0]})"
    return Verdict(reason, conclusive=False)


@torch.inference_mode(False)
@torch.no_grad()
def _difference(real: TracedModel, config: dict[str, Any], seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)
    sequences = [
        torch.randint(3, VOCAB_SIZE, (length,), generator=generator).tolist() for length in _STEPS[-1]
    ]
    blocks = _one_of_each_kind(real)
    with tempfile.TemporaryDirectory() as name, _quiet():
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        try:
            plain = build_meta_model(read_config(SafetensorsSource(name)))
            weights = _fill(plain, real, blocks, generator)
            expected = torch.cat(
                [plain(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids in sequences]
            )
        except MemoryError:
            raise
        except Exception as error:
            raise _UncheckableError(f"{type(error).__name__}: {error!s:.200}") from error
        save_file(weights, folder / "model.safetensors")
        del plain, weights
        found = _packed_logits(TracedModel(SafetensorsSource(name)), blocks, sequences)
    return float((found - expected).abs().max() / expected.abs().max())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """transformers' advice, such as to install faster kernels, is about the reference and not about our runner."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _one_of_each_kind(architecture: TracedModel) -> list[int]:
    """The first two blocks, the last, and the first of each kind."""

    def kind(index: int) -> object:
        layer = architecture.skeleton.get_submodule(f"{architecture.trace.layers_path}.{index}")
        # Switches, such as whether it has rotary embeddings. A layer's index may look like one.
        settings = [
            [type(module), *(item for item in vars(module).items() if _is_switch(*item))]
            for module in layer.modules()
        ]
        return repr((settings, architecture.trace.layers[index].kv))

    kinds = {
        frozenset(map(kind, layers)): block
        for block, layers in reversed(list(enumerate(architecture.blocks)))
    }
    return sorted({*kinds.values(), *range(architecture.num_blocks)[:2], architecture.num_blocks - 1})


def _is_switch(name: str, value: object) -> bool:
    return isinstance(value, str | None) or (isinstance(value, int) and value in (0, 1) and "idx" not in name)


def _fill(
    model: Any, real: TracedModel, blocks: list[int], generator: torch.Generator
) -> dict[str, torch.Tensor]:
    """Gives the model random weights, and makes the layers of the other blocks do nothing."""
    layers = model.get_submodule(real.trace.layers_path)
    kept = {index for block in blocks for index in real.blocks[block]}
    for index in set(range(len(layers))) - kept:
        traced = real.trace.layers[min(index, len(real.trace.layers) - 1)]
        layers[index] = _Skipped(layers[index], traced.skip)
    tensors = [
        (module, key, f"{path}.{key}".lstrip("."), tensor)
        for path, module in model.named_modules(remove_duplicate=False)
        for key, tensor in stored_tensors(module)
    ]
    if (count := sum(tensor.numel() for *_, tensor in tensors)) > _MAX_WEIGHTS:
        raise ValueError(f"it would have {count} weights")
    for module, key, name, empty in tensors:
        set_tensor(module, key, _random(module, name, empty, generator))
    return {name: getattr(module, key).data.clone() for module, key, name, _ in tensors}


def _random(module: nn.Module, name: str, empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """No value is 0 or 1, so that every tensor matters."""
    if not empty.is_floating_point():
        return torch.zeros_like(empty, device="cpu")
    values = torch.rand(empty.shape, generator=generator).sub_(0.5)
    if name.endswith("q_norm.weight"):
        # Gemma 4 does not scale its scores. With a weight near 1 they would be so sharp as to amplify rounding.
        return (values + 1) / 8
    if empty.dim() < 2:
        return values + (-1 if name.endswith("A_log") else 0 if name.endswith("bias") else 1)
    return values.mul_(2 if isinstance(module, nn.Embedding) else 3 / empty.shape[-1] ** 0.5)


class _Skipped(nn.Module):
    def __init__(self, layer: nn.Module, skip: Any) -> None:
        super().__init__()
        self._state = layer, skip

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state[0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._state[1](dict(enumerate(args)) | kwargs)


def _packed_logits(architecture: TracedModel, blocks: list[int], sequences: list[list[int]]) -> torch.Tensor:
    """Each block has a runner of its own, as if on a node of its own."""
    ends = EmbeddingAndHead(architecture, _PLACEMENT)
    runners = [ModelRunner(architecture, range(block, block + 1), _PLACEMENT, 2**34) for block in blocks]
    logits: list[list[torch.Tensor]] = [[] for _ in sequences]
    for starts, stops in itertools.pairwise([(0, 0), *_STEPS]):
        spans = list(zip(starts, stops, sequences, strict=True))
        rows = [Row(i, a, b - a, b - a, reserve=len(ids)) for i, (a, b, ids) in enumerate(spans)]
        hidden = ends.embed([token for a, b, ids in spans for token in ids[a:b]], rows)
        for runner in runners:
            ((answers, hidden),) = runner.run([StepInput(0, rows, hidden)], runner.span)
            assert all(answer.outcome is Outcome.DONE for answer in answers)
        for own, part in zip(logits, ends.logits(hidden).split([row.length for row in rows]), strict=True):
            own.append(part)
    return torch.cat([part for own in logits for part in own])
