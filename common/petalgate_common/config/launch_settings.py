"""The options of `up`, `join`, `start` and `plan`."""

import contextlib
import ipaddress
import re
import urllib.parse
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from petalgate_common.cluster.model_messages import ModelName
from petalgate_common.config import settings, values
from petalgate_common.config.settings import (
    DEFAULT_MODEL,
    POSITIONAL,
    REPEATABLE,
    GatewayOptions,
    Settings,
    allowing_json_field,
)
from petalgate_common.config.values import Dtype, KvDtype, Quantize, UserPath

MAX_PROCESSES = 64


def _check_host(host: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    if not re.fullmatch(r"[\w.-]{1,253}", host):
        raise ValueError(f"expected an address without a port (--port-range sets those), got {host!r}")
    return host


def _check_gateway_url(url: str) -> str:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if re.fullmatch(r"https?://[!-~]+", url) and not (parts.query or parts.fragment or parts.username):
            values.split_address(parts.netloc, default_port=0)
            return url
    raise ValueError(f"expected a URL such as http://10.0.0.1:8000, got {url!r}")


_Host = Annotated[str, AfterValidator(_check_host)]


class MachineOptions(settings.WorkerOptions, settings.StorageOptions):
    listen: _Host | None = None
    """Address that nodes and workers listen on. Default: the one that the other machines reach."""
    announce: _Host | None = None
    """Address at which the other machines reach this one, if a NAT or container hides it."""
    port_range: values.PortRange | None = None
    """Ports to use, as FIRST-LAST: for each model one, one per node and two per worker. Default: any free ones."""
    logdir: UserPath | None = None
    """Folder for one log file per process. Default: in the user's log folder, on Linux ~/.local/state/petalgate/log."""


class UpSettings(GatewayOptions, MachineOptions):
    model: Annotated[str, REPEATABLE] = Field(default=DEFAULT_MODEL, min_length=1)
    """Hugging Face model id, a folder, or a GGUF file; repeat for more. ORG/REPO:Q4_K_M chooses a GGUF variant."""
    more_models: tuple[ModelName, ...] = ()
    """A model to serve beside the first, as a repeated --model gives it; repeat for more."""
    workers: int = Field(default=2, ge=0, le=MAX_PROCESSES)
    """Worker processes. With a GPU the default is 1."""
    nodes: int = Field(default=2, ge=0, le=MAX_PROCESSES)
    """Spans that this machine's blocks are cut into; 0 keeps them in each worker. GPUs get one each by default."""
    replicas: int = Field(default=1, ge=1, le=16)
    """Nodes per span."""
    blocks: values.Span | Literal["none"] | None = None
    """Blocks of the first model to hold here, as A:B, or none. Default: all, or with --host all that fit."""

    @model_validator(mode="before")
    @classmethod
    def _split_models(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(models := given.get("model"), list | tuple) and models:
            more = given.get("more_models", ())
            return given | {
                "model": models[0],
                "more_models": [*models[1:], *more] if isinstance(more, list | tuple) else more,
            }
        return given

    @model_validator(mode="after")
    def _blocks_have_nodes(self) -> Self:
        if self.blocks and not self.nodes:
            raise ValueError("--nodes 0 keeps all the blocks in each worker, so it takes no --blocks")
        return self


class _JoinOptions(MachineOptions):
    tls_ca: UserPath | None = None
    """PEM file of the CA that signed the gateway's certificate, if the system does not trust it."""


class JoinSettings(_JoinOptions):
    url: Annotated[str, AfterValidator(_check_gateway_url), POSITIONAL]
    """The gateway."""
    model: str = Field(default_factory=str)
    """Refuse to join unless the cluster serves this model. A folder or file is taken as --model-folder."""
    model_folder: UserPath | None = None
    """A local copy of the model, or of some of its files."""
    revision: str | None = None
    """Not used: the gateway's machine decides it."""
    dht_prefix: values.DhtPrefix | None = None
    """Not used: the gateway's machine decides it."""
    workers: int = Field(default=0, ge=0, le=MAX_PROCESSES)
    """Worker processes."""
    nodes: int = Field(default=1, ge=0, le=MAX_PROCESSES)
    """Spans that this machine's blocks are cut into. GPUs get one each by default."""
    blocks: values.Span | None = None
    """Blocks of the first model to hold, as A:B. Default: as many as fit, where the cluster most needs them."""

    @model_validator(mode="after")
    def _something_runs(self) -> Self:
        if not self.nodes and (self.blocks or not self.workers):
            raise ValueError("--nodes 0 needs --workers, and takes no --blocks")
        return self


class StartSettings(GatewayOptions, _JoinOptions):
    file: Annotated[UserPath, POSITIONAL]
    """The TOML file that lists every machine's processes."""
    host: str = Field(default_factory=lambda: "127.0.0.1")
    """Address that the HTTP server listens on. Default: that of the file's [gateway]."""
    port: int = Field(default_factory=lambda: 0, ge=0, le=65535)
    """Not used: the file's [gateway] gives it."""


with allowing_json_field():

    class PlanSettings(Settings):
        model: Annotated[str, POSITIONAL] = Field(default=DEFAULT_MODEL, min_length=1)
        """Hugging Face model id, a folder, or a GGUF file. ORG/REPO:Q4_K_M chooses a GGUF variant."""
        memory: Annotated[tuple[values.Size, ...], values.COMMA_SEPARATED] = Field(
            min_length=1, max_length=256
        )
        """The free memory of each machine or GPU, such as 24G,16G,8G. The first also runs the workers."""
        revision: str | None = None
        """Branch, tag or commit of a hub model."""
        workers: int = Field(default=2, ge=1, le=MAX_PROCESSES)
        """Worker processes."""
        device: values.Device = "auto"
        """cpu or cuda: what the memory belongs to. auto takes CUDA where this machine has it."""
        dtype: Dtype = "auto"
        """Type of weights and activations. auto is 16-bit on CUDA, and on CPU float32 if that fits."""
        quantize: Quantize | None = None
        """How to hold the blocks' weights. Default: the first of these that fits."""
        kv_dtype: KvDtype = "auto"
        """How to hold the KV cache. auto is 16-bit for a quantised file, and otherwise follows --dtype."""
        nodes: int = Field(default=1, ge=1, le=MAX_PROCESSES)
        """Spans that the first machine's blocks are cut into."""
        draft_model: str | None = None
        """A small model with the same tokenizer, which each worker runs to draft tokens."""
        max_context: int | None = Field(default=None, ge=2)
        """The context length to plan for. Default: the longest that the model and the memory allow."""
        json: bool = False  # type: ignore[assignment]
        """Print the report as JSON."""


with allowing_json_field():

    class DoctorSettings(Settings):
        device: values.Device = "auto"
        """auto, cpu, cuda or cuda:N. auto checks every GPU, or the CPU if none can be used."""
        dtype: Dtype = "auto"
        """Type in which the kernels are checked. auto is the one that a node would choose."""
        json: bool = False  # type: ignore[assignment]
        """Print the report as JSON."""
