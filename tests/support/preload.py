"""The imports of the templates that Petalgate's processes are forked from: `preload.py gateway|worker`."""

import importlib
import pkgutil
import sys


def import_all(name):
    package = importlib.import_module(name)
    for module in pkgutil.walk_packages(package.__path__, f"{name}."):
        if not module.name.endswith("__main__") and ".triton_src." not in module.name:
            importlib.import_module(module.name)


def import_worker():
    importlib.import_module("petalgate_worker.__main__").set_environment()
    import_all("petalgate_worker")

    import transformers

    # transformers imports each of these at its first use.
    for kind in ("llama", "gemma3", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"):
        assert transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    assert transformers.AutoTokenizer


if sys.argv[-1] == "worker":
    import_worker()
for module in ("petalgate.cli", "petalgate.server.main"):
    importlib.import_module(module)
