"""The check at start: a shrunk copy of the model must give plain transformers' logits through our runner."""

import functools
import hashlib
import json
import logging
from pathlib import Path

import torch
import transformers
from platformdirs import user_cache_path

from petalgate_worker.model.check.comparison import compare_with_transformers
from petalgate_worker.model.tracing.traced_model import TracedModel

_log = logging.getLogger(__name__)

_verdicts: dict[str, str | None] = {}


def find_fault(architecture: TracedModel) -> str | None:
    """Why the model cannot run. The answer is kept for this config, these libraries and this code."""
    identity = [architecture.checkpoint.config_fingerprint, torch.__version__, transformers.__version__]
    key = hashlib.sha256(json.dumps([*identity, _code_digest()]).encode()).hexdigest()
    if key not in _verdicts:
        path = user_cache_path("petalgate") / "checks" / f"{key}.json"
        try:
            _verdicts[key] = json.loads(path.read_bytes())
        except (OSError, ValueError):
            _log.info(
                "checking %s against transformers, on a small random copy", architecture.checkpoint.name
            )
            _verdicts[key], conclusive = compare_with_transformers(architecture)
            if conclusive:
                _remember(path, _verdicts[key])
    return _verdicts[key]


def _remember(path: Path, verdict: str | None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(verdict))
    except OSError as error:
        _log.info("the check will run again at the next start: %s", error)


@functools.cache
def _code_digest() -> str:
    files = sorted(
        path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".c", ".h")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
