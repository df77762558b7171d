"""The swarm, over Petals and hivemind. Importing this package makes `import petals` work."""

import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from typing import NoReturn

import transformers.utils

# Petals was written against hivemind 1.1.10, which exported these at the top.
_MOVED = {
    "hivemind.p2p": ("P2P", "P2PContext", "PeerID"),
    "hivemind.compression": (
        "deserialize_tensor_stream",
        "deserialize_torch_tensor",
        "serialize_torch_tensor",
    ),
    "hivemind.utils.asyncio": ("anext",),
    "hivemind.utils.logging": ("get_logger",),
    "hivemind.utils.nested": ("nested_compare", "nested_flatten", "nested_pack"),
    "hivemind.utils.serializer": ("MSGPackSerializer",),
    "hivemind.utils.tensor_descr": ("BatchTensorDescriptor", "TensorDescriptor"),
    "hivemind.utils.timed_storage": ("MAX_DHT_TIME_DISCREPANCY_SECONDS", "TimedStorage", "get_dht_time"),
}


def _no_download(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("Petals loads no weights here")


def _make_petals_importable() -> None:
    import hivemind

    for module, names in _MOVED.items():
        for name in names:
            setattr(hivemind, name, getattr(importlib.import_module(module), name))
    vars(transformers.utils).setdefault("get_file_from_repo", _no_download)
    os.environ["PETALS_IGNORE_DEPENDENCY_VERSION"] = "1"
    os.environ["PETALS_LOGGING"] = "False"
    sys.path.insert(0, str(Path(__file__).parent / "_vendor" / "petals-2.2.0.post1-py3-none-any.whl"))

    # Importing Petals takes over the root logger.
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    importlib.import_module("petals.server.server")
    hivemind.utils.logging.use_hivemind_log_handler("nowhere")
    root.handlers, root.level = handlers, level
    logging.addLevelName(logging.WARNING, "WARNING")
    # Peers come and go; what that means for us is logged where we act on it.
    verbose = logging.getLogger("petalgate_worker").isEnabledFor(logging.DEBUG)
    for package in ("hivemind", "petals"):
        logging.getLogger(package).setLevel(logging.INFO if verbose else logging.CRITICAL)


# The framing, a node's server and a worker's connection work without hivemind, as `make gpu-report` needs.
if importlib.util.find_spec("hivemind"):
    _make_petals_importable()
