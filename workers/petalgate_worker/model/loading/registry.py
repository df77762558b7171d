"""Chooses the weight source for what --model names."""

from pathlib import Path

from petalgate_worker.model.loading.gguf.files import open_gguf, open_gguf_repo
from petalgate_worker.model.loading.gguf.source import GgufSource
from petalgate_worker.model.loading.safetensors_source import NoConfigError, SafetensorsSource
from petalgate_worker.model.loading.source import WeightSource


def open_source(model: str, revision: str | None = None, folder: Path | None = None) -> WeightSource:
    """With a `folder`, `model` is only a name."""
    if files := open_gguf(model, revision, folder):
        return GgufSource(files)
    try:
        return SafetensorsSource(model, revision, folder)
    except NoConfigError:
        if files := open_gguf_repo(model, revision):
            return GgufSource(files)
        raise
