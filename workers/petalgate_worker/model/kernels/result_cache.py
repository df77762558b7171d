"""Keeps what the checks at start and tuning have found, in the user's cache, for as long as the code is the same."""

import functools
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path

_log = logging.getLogger(__name__)


MODEL_RESULTS, GPU_RESULTS = "checks", "gpu"


def result_path(folder: str, *identity: object) -> Path:
    """`identity` is all else that the result depends on."""
    key = json.dumps([*identity, torch.__version__, _code_digest()], default=str)
    return user_cache_path("petalgate") / folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def recall(path: Path) -> Any:
    """Raises a `KeyError` if nothing is known."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise KeyError(path) from error


def remember(path: Path, result: object) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    except OSError as error:
        _log.info("a check will run again at the next start: %s", error)


def forget(folder: str) -> None:
    for path in (user_cache_path("petalgate") / folder).glob("*.json"):
        path.unlink(missing_ok=True)


@functools.cache
def _code_digest() -> str:
    files = sorted(
        path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".c", ".h")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
