"""The check at start: a shrunk copy of the model must give plain transformers' logits through our runner."""

import logging
from pathlib import Path

import transformers

from petalgate_worker.model.check.comparison import compare_with_transformers
from petalgate_worker.model.gpu.cards import no_emulation
from petalgate_worker.model.kernels.result_cache import MODEL_RESULTS, recall, remember, result_path
from petalgate_worker.model.tracing.traced_model import TracedModel

_log = logging.getLogger(__name__)

_verdicts: dict[Path, str | None] = {}


def find_fault(architecture: TracedModel) -> str | None:
    """Why the model cannot run. The answer is kept for this config, these libraries and this code."""
    path = result_path(MODEL_RESULTS, architecture.checkpoint.config_fingerprint, transformers.__version__)
    if path not in _verdicts:
        try:
            _verdicts[path] = recall(path)
        except KeyError:
            _log.info(
                "checking %s against transformers, on a small random copy", architecture.checkpoint.name
            )
            with no_emulation():
                _verdicts[path], conclusive = compare_with_transformers(architecture)
            if conclusive:
                remember(path, _verdicts[path])
    return _verdicts[path]
