"""The names under which a model and our protocol appear in a swarm."""

import re
from pathlib import Path

from petalgate_proto.settings import ModelSettings
from petalgate_worker.model.architecture import Architecture

PROTOCOL_VERSION = 1
STREAM_PROTOCOL = "/petalgate/steps"
# Goes in `ServerInfo.version`, which tells our nodes from stock servers.
SERVER_VERSION = "petalgate"


def dht_prefix(settings: ModelSettings, architecture: Architecture) -> str:
    if settings.dht_prefix:
        return settings.dht_prefix
    name = re.sub(r"[.\s]", "-", Path(settings.model).absolute().name)
    return f"{name}-hf" if architecture.config.model_type == "llama" and not name.endswith("-hf") else name


def block_uids(prefix: str, blocks: range) -> list[str]:
    return [f"{prefix}.{index}" for index in blocks]
