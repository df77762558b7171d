"""`python -m petalgate_worker worker|node|prepare`, which the `petalgate` command runs."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

import uvloop

from petalgate_proto.launching import UpSettings
from petalgate_proto.process import SETTINGS_VARIABLE, StartupError, run_role
from petalgate_proto.settings import NodeSettings, WorkerSettings

_ENVIRONMENT = {
    # OpenMP threads spin long enough to catch the next product of a step, and then leave the cores to
    # the next process on the route.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    # oneDNN keeps a kernel for every number of rows that it has seen: over 400 MiB of them by default.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRPC_VERBOSITY": "NONE",
    # Else gRPC logs, and may stall, when p2pd is spawned.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}


def _run(settings: WorkerSettings | NodeSettings | UpSettings) -> None:
    with _importing():
        if isinstance(settings, WorkerSettings):
            from petalgate_worker import worker
        elif isinstance(settings, NodeSettings):
            from petalgate_worker import node
        else:
            from petalgate_worker import prepare
    if isinstance(settings, WorkerSettings):
        uvloop.run(worker.serve(settings))
    elif isinstance(settings, NodeSettings):
        uvloop.run(node.serve(settings))
    else:
        print(prepare.prepare(settings).model_dump_json())


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """torch and transformers make a million lasting objects; scanning them slows the start and stalls steps."""
    gc.disable()
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartupError(
            f'this needs the worker extra ({error.name} is missing): run pip install ".[worker]" in the checkout'
        ) from error
    gc.freeze()
    gc.enable()


def set_environment() -> None:
    """Comes before torch and gRPC are imported, which read it once."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def main() -> None:
    set_environment()
    kinds: dict[str, type[WorkerSettings | NodeSettings | UpSettings]] = {
        "worker": WorkerSettings,
        "node": NodeSettings,
        "prepare": UpSettings,
    }
    settings = kinds[sys.argv[1]].model_validate_json(os.environ.pop(SETTINGS_VARIABLE))
    run_role(lambda: _run(settings), settings.log_level)


if __name__ == "__main__":
    main()
