"""Connects the model store's downloader to the Hugging Face hub."""

import logging
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from petalgate_common.errors import StartupError
from petalgate_common.model_store.gguf_shards import GgufPart
from petalgate_common.model_store.gguf_variants import split_variant
from petalgate_common.model_store.store import ModelStore
from petalgate_worker.model.loading.gguf.download import HubFile
from petalgate_worker.model.loading.hub import download_file

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubClient:
    repo: str
    commit: str

    def cached(self, name: str, part: GgufPart | None) -> Path | None:
        if part:
            return HubFile(self.repo, self.commit, part).cached(name)
        path = huggingface_hub.try_to_load_from_cache(self.repo, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def download(self, name: str, part: GgufPart | None, *, force: bool) -> Path:
        if part:
            return HubFile(self.repo, self.commit, part).download(name, part.shards[name], force=force)
        _log.info("getting %s from the hub", name)
        try:
            return download_file(self.repo, self.commit, name, force=force)
        except Exception as error:
            raise StartupError(f"the hub did not give it ({type(error).__name__})") from error


def hub_for(store: ModelStore) -> HubClient | None:
    """None if the store's model came from a folder."""
    manifest = store.manifest()
    return HubClient(split_variant(manifest.model)[0], manifest.revision) if manifest.revision else None
