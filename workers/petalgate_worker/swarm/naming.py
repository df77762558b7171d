"""The names under which a model and our protocol appear in a swarm."""

import re
from pathlib import Path

from petalgate_common.config.settings import ModelSettings
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.gguf.source import GgufSource

PROTOCOL_VERSION = 1
STREAM_PROTOCOL = "/petalgate/steps"
# Goes in `ServerInfo.version`, which tells our nodes from stock servers.
SERVER_VERSION = "petalgate"


def dht_prefix(settings: ModelSettings, architecture: Architecture) -> str:
    if isinstance(architecture.checkpoint, GgufSource):
        return settings.dht_prefix or gguf_prefix(settings.model)
    return settings.dht_prefix or derived_prefix(settings.model, architecture.config.model_type)


def gguf_prefix(model: str) -> str:
    """The file's name, or that which a variant's file usually has. The suffix keeps out safetensors nodes."""
    name, _, variant = Path(model).absolute().name.partition(":")
    if variant.lower().endswith(".gguf"):
        name, variant = variant, ""
    name = re.sub(r"(?i)(-00001-of-[0-9]{5})?[-.]gguf$", "", name)
    return re.sub(r"[.\s]", "-", "-".join(filter(None, (name, variant.upper(), "gguf"))))


def derived_prefix(model: str, family: str) -> str:
    """Petals' own rule for a hub id. It has none for a folder, for which we take the folder's name."""
    keeps_owner = family == "bloom" and not Path(model).expanduser().is_dir()
    name = re.sub(r"[.\s]", "-", model if keeps_owner else Path(model).absolute().name)
    if family == "bloom":
        return f"{name}-petals"
    return f"{name}-hf" if family == "llama" and not name.endswith("-hf") else name


def block_uids(prefix: str, blocks: range) -> list[str]:
    return [f"{prefix}.{index}" for index in blocks]
