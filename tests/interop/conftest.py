import pytest

from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from tests.support import warm_start
from tests.support.models import SMOL
from tests.support.processes import ROOT


@pytest.fixture(scope="session", autouse=True)
def warm_stock_petals(request):
    if not request.config.getoption("--cold-start"):
        preload = [ROOT / "tests/interop/preload.py"]
        warm_start.enable(ROOT / ".venv-stock/bin/python", preload, {"PYTHONPATH": str(ROOT)})


@pytest.fixture(scope="session")
def smol():
    """The options that give a stock process the model, which it cannot download, under Petals' name for it."""
    checkpoint = SafetensorsSource(SMOL)
    checkpoint.require("model.safetensors")
    return {"model": checkpoint.folder, "dht_prefix": "SmolLM2-135M-Instruct-hf", "threads": 1}
