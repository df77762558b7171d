"""`python -m petalgate_worker worker|node|prepare|fetch|plan|doctor|forkserver`, which the `petalgate` command runs."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

import uvloop

from petalgate_common.config.launch_settings import DoctorSettings, PlanSettings
from petalgate_common.config.provision_messages import FetchRequest, PrepareRequest
from petalgate_common.config.settings import NodeSettings, ProcessOptions, WorkerSettings
from petalgate_common.errors import StartupError
from petalgate_common.fork_protocol import FORK_SERVER_ROLE, ForkServerSettings
from petalgate_common.process import SETTINGS_VARIABLE, run_role
from petalgate_worker.fork_server import serve_forks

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
_RoleSettings = WorkerSettings | NodeSettings | PrepareRequest | FetchRequest | PlanSettings | DoctorSettings
_SETTINGS_BY_ROLE: dict[str, type[_RoleSettings]] = {
    "worker": WorkerSettings,
    "node": NodeSettings,
    "prepare": PrepareRequest,
    "fetch": FetchRequest,
    "plan": PlanSettings,
    "doctor": DoctorSettings,
}


def _run(settings: _RoleSettings) -> None:
    if isinstance(settings, WorkerSettings):
        with _importing():
            from petalgate_worker.worker import main as worker
        uvloop.run(worker.serve(settings))
    elif isinstance(settings, NodeSettings):
        with _importing():
            from petalgate_worker.node import main as node
        uvloop.run(node.serve(settings))
    elif isinstance(settings, PrepareRequest):
        with _importing():
            from petalgate_worker.provision.prepare import run_task
        run_task(settings)
    elif isinstance(settings, FetchRequest):
        with _importing():
            from petalgate_common.model_store.download_log import record_files_in
            from petalgate_common.model_store.downloader import ModelDownloader
            from petalgate_worker.provision.hub_client import hub_for
        record_files_in(settings.download_log)
        ModelDownloader(settings.shelf, hub_for(settings.shelf)).fetch_from_hub(settings.name)
    elif isinstance(settings, DoctorSettings):
        with _importing():
            from petalgate_worker.provision.doctor import print_diagnosis
        print_diagnosis(settings)
    else:
        with _importing():
            from petalgate_worker.provision.plan import print_plan
        print_plan(settings)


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
    """Call this before importing torch or gRPC, which read the environment once."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def main() -> None:
    set_environment()
    role = sys.argv[1]
    if role == FORK_SERVER_ROLE:
        role = serve_forks(ForkServerSettings.model_validate_json(os.environ.pop(SETTINGS_VARIABLE)))
    settings = _SETTINGS_BY_ROLE[role].model_validate_json(os.environ.pop(SETTINGS_VARIABLE))
    logs = settings if isinstance(settings, ProcessOptions) else ProcessOptions()
    run_role(lambda: _run(settings), logs.log_level, logs.log_format)


if __name__ == "__main__":
    main()
