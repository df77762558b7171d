import pytest

from petalgate_worker.model.loading.checkpoint import Checkpoint
from tests.support.models import SMOL


@pytest.fixture(scope="session")
def smol():
    """The options that give a stock process the model, which it cannot download, under Petals' name for it."""
    checkpoint = Checkpoint(SMOL)
    checkpoint.require("model.safetensors")
    return {"model": checkpoint.folder, "dht_prefix": "SmolLM2-135M-Instruct-hf", "threads": 1}
