"""The options of each command. Flags, `PETALGATE_*` variables and config keys all come from these fields."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field, model_validator

from petalgate_common.config import values
from petalgate_common.config.values import Count, Seconds, Size, UserPath
from petalgate_common.errors import StartupError
from petalgate_common.rpc import limits
from petalgate_common.security.secret import MIN_CHARACTERS, Secret

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# It bounds a worker's index of prefixes, which takes about 60 bytes a token. The nodes' memory runs out first.
MAX_PREFIX_CACHE_TOKENS = 2**22
# In `Annotated`, it makes a field an argument of its command instead of a flag.
POSITIONAL = object()
# In `Annotated`, it lets a flag of one value be repeated. A validator of its class takes the list apart.
REPEATABLE = object()
# In `Annotated`, it keeps a variable or a config key that is meant for `up` from reaching another command's option.
FLAG_ONLY = object()
_MAX_SECRET_CHARACTERS = 4096
# In place of these options' defaults. Only the process that has chosen its device can tell which hold.
_GPU_DEFAULTS = {"max_step_tokens": 2048, "max_active": 128}


def _default_max_active() -> int:
    # LocalAI's way of sizing a backend.
    text = os.environ.get("PYTHON_GRPC_MAX_WORKERS", "").strip() or "32"
    if not (text.isdecimal() and len(text) < 5 and 1 <= int(text) <= 4096):
        raise StartupError(f"PYTHON_GRPC_MAX_WORKERS: expected a number from 1 to 4096, got {text!r}")
    return int(text)


@contextlib.contextmanager
def allowing_json_field() -> Iterator[None]:
    """For the class of a command with --json, since pydantic has a deprecated method of that name.

    Each class must declare the field itself: where it is inherited, pydantic 2.11 takes that method as its default.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'Field name "json"')
        yield


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def merge(cls, *sources: "Settings", **overrides: object) -> Self:
        """Takes each field from `overrides`, or else from the last of `sources` in which it is not None."""
        found = {k: v for each in sources for k, v in each if v is not None and k not in each._undecided}
        found |= overrides
        return cls.model_validate({key: value for key, value in found.items() if key in cls.model_fields})

    def to_json(self) -> str:
        """For another process, which applies the defaults that depend on its device."""
        return self.model_dump_json(exclude=self._undecided)

    def for_device(self, device_type: str) -> Self:
        keys = self._undecided - (
            {"max_active"} if os.environ.get("PYTHON_GRPC_MAX_WORKERS", "").strip() else set()
        )
        return self.model_copy(update={key: _GPU_DEFAULTS[key] for key in keys if device_type == "cuda"})

    @property
    def _undecided(self) -> set[str]:
        return {key for key in _GPU_DEFAULTS if key in type(self).model_fields} - self.model_fields_set


class ProcessOptions(Settings):
    grace: float = Field(default=15, ge=0, allow_inf_nan=False)
    """Seconds that running streams get to finish after SIGTERM."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["text", "json"] = "text"
    """json gives one object per line."""
    secret: str | None = Field(default=None, repr=False)
    """The cluster secret. A worker or node without one is open to anyone who can reach it."""
    secret_file: UserPath | None = None
    """File that holds the cluster secret, in place of --secret."""

    def cluster_secret(self) -> Secret | None:
        text = self.secret_text()
        return None if text is None else Secret(text)

    def secret_text(self) -> str | None:
        text = self.secret
        if self.secret_file:
            try:
                with self.secret_file.open(encoding="utf-8-sig") as file:
                    text = file.read(_MAX_SECRET_CHARACTERS)
            except (OSError, ValueError) as error:
                raise StartupError(f"cannot read --secret-file {self.secret_file}: {error}") from error
            if self.secret is not None and self.secret.strip() != text.strip():
                raise StartupError(
                    "--secret and --secret-file differ; give one, and look for it in the variables too"
                )
        if text is not None and len(text.strip()) < MIN_CHARACTERS:
            raise StartupError(f"the cluster secret needs at least {MIN_CHARACTERS} characters")
        return None if text is None else text.strip()


class StorageOptions(Settings):
    data_dir: UserPath = Field(default_factory=lambda: user_data_path("petalgate"))
    """Folder for what outlasts a restart. Default: the user's data folder, on Linux ~/.local/share/petalgate."""


class DatabaseOptions(StorageOptions):
    database: values.DatabaseUrl | None = Field(default=None, repr=False)
    """postgresql://USER:PASSWORD@HOST/NAME, for keys and responses of many gateways. Default: files in --data-dir."""


class _Recovery(Settings):
    recovery_timeout: Seconds = 60
    """Seconds that a running stream waits for a lost worker or node to be replaced."""


class GrpcOptions(ProcessOptions):
    grpc_cert: UserPath | None = None
    """PEM file of this process's certificate, for gRPC. Default: derived from the secret, if any."""
    grpc_key: UserPath | None = None
    """PEM file of its private key, if that is not in --grpc-cert."""
    grpc_ca: UserPath | None = None
    """PEM file of the CA that must have signed the other end's gRPC certificate."""


class RequestLimits(Settings):
    max_body: Size = Field(default=16 * 2**20, le=32 * 2**20)
    """Largest request body, 32M at most."""
    max_json_depth: int = Field(default=100, ge=8, le=200)
    """Deepest nesting of a request body."""
    max_json_values: Count = 1_000_000
    """Most values in a request body; each token id is one."""
    max_messages: Count = 10_000
    """Most messages in a chat, or input items in a response."""
    max_n: int = Field(default=128, ge=1, le=limits.MAX_CHOICES)
    """Most choices for one prompt."""
    max_prompts: int = Field(default=2048, ge=1, le=limits.MAX_CHOICES)
    """Most prompts, or texts to embed, in one call."""
    max_stop_strings: int = Field(default=64, ge=0, le=limits.MAX_STOP_STRINGS)
    """Most stop strings in a request."""
    max_schema: Size = Field(default=2**20, le=limits.MAX_GRAMMAR_CHARACTERS // 2)
    """Largest size of a request's schemas, grammar and tools together, as compact JSON; 4M at most."""
    receive_timeout: Seconds = 60
    """Seconds that a client may take to send a request."""


class GatewayOptions(GrpcOptions, RequestLimits, _Recovery, DatabaseOptions):
    host: str = "127.0.0.1"
    """Address that the HTTP server listens on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """Port of the HTTP server; 0 takes a free one."""
    api_key: tuple[values.ApiKey, ...] = Field(default=(), repr=False)
    """An admin key, besides those of `petalgate keys`; repeat for more."""
    no_auth: bool = False
    """Listen beyond loopback although there is no key, and so let in anyone who can reach the port."""
    cors_origin: tuple[values.Origin, ...] = ()
    """A web origin whose pages may call the API, or *; repeat for more."""
    tls_cert: UserPath | None = None
    """PEM file of this process's certificate, for HTTPS."""
    tls_key: UserPath | None = None
    """PEM file of its private key, if that is not in --tls-cert."""
    max_queued: int = Field(default=256, ge=0)
    """Requests per model that may wait for a worker; more get a 429."""
    queue_timeout: Seconds = 50
    """Seconds that a request may wait for a worker before it gets a 429."""
    send_timeout: Seconds = 60
    """Seconds that a client may leave its reply unread before it is dropped."""
    ping_interval: Seconds = 15
    """Seconds between keep-alive events on a stream."""
    retention_days: float = Field(default=30, gt=0, allow_inf_nan=False)
    """Days for which a stored response is kept."""
    max_stored: Count = 100_000
    """Stored responses to keep for each key; the oldest go first."""
    database_timeout: Seconds = 60
    """Seconds that a stored response pauses while the --database is away, before it fails."""
    idle_timeout: Seconds | None = None
    """Seconds without a request after which `up` or `start` unloads a model until the next one. Default: never."""


class ModelSettings(ProcessOptions):
    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """Hugging Face model id, a folder, or a GGUF file. ORG/REPO:Q4_K_M chooses a GGUF variant."""
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    model_folder: UserPath | None = None
    """Folder or GGUF file to read the model from, while --model only names it."""
    device: values.Device = "auto"
    """auto, cpu, cuda or cuda:N. auto takes a GPU that torch can use; for a GGUF or quantised file, one with Triton."""
    dtype: values.Dtype = "auto"
    """Type of weights and activations. auto is 16-bit on CUDA, but for Gemma before Ampere, and else float32."""
    quantize: values.Quantize = "none"
    """How to hold the blocks' weights. On a CPU, nf4 needs bitsandbytes."""
    kv_dtype: values.KvDtype = "auto"
    """How to hold the KV cache. auto is 16-bit for a quantised file, and otherwise follows --dtype."""
    threads: Count | None = None
    """CPU threads per process. Default: the cores that no other Petalgate process is using."""
    max_memory: Size | None = None
    """Device memory for weights and KV caches, such as 8G; the processes take more. Default: what they leave free."""
    kv_memory: Size | None = None
    """Most memory for one process's KV cache. Default: a share of what the weights leave."""
    max_step_tokens: int = Field(default=256, ge=1, le=8192)
    """Most tokens in one step; longer prompts go in chunks. On a GPU the default is 2048."""
    without_kernel: Annotated[tuple[values.GpuKernel, ...], values.COMMA_SEPARATED] = ()
    """Use torch in place of attention, matmul, experts, norm, gate, recurrent, fla or graphs on a GPU; repeatable."""
    step_timeout: Seconds = 120
    """Seconds that one step may take before its process counts as hung."""
    dht_prefix: values.DhtPrefix | None = None
    """The model's name in the swarm. Default: derived from --model as Petals does."""


class WorkerOptions(ModelSettings, GrpcOptions, _Recovery):
    max_active: int = Field(default_factory=_default_max_active, ge=1, le=4096)
    """Sequences that one worker generates at once. Default: PYTHON_GRPC_MAX_WORKERS, or else 32, or 128 on a GPU."""
    max_context: int | None = Field(default=None, ge=2)
    """Most tokens of prompt and reply together. Default: all that the model and the KV caches allow."""
    prefix_cache: int = Field(default=MAX_PREFIX_CACHE_TOKENS, ge=0)
    """Most tokens of finished sequences that a worker leaves on its nodes for reuse, if memory allows; 0 for none."""
    replay_memory: values.SizeOrZero | None = None
    """Memory for a worker's copy of its nodes' inputs, for replay; 0 for none. Default: 1/32 of the free RAM."""
    speculate: int = Field(default=8, ge=0, le=15)
    """Most tokens to draft ahead for one sequence; 0 turns speculation off."""
    draft_model: str | None = None
    """A small model with the same tokenizer, which each worker runs to draft tokens."""
    chat_template: UserPath | None = None
    """File with a Jinja chat template, in place of the model's own."""
    tool_format: values.ToolFormatName = "auto"
    """How the model writes tool calls, such as hermes, qwen-xml, harmony or built-in. auto reads its template."""
    reasoning_format: values.ReasoningFormatName = "auto"
    """How the model marks its reasoning, such as think or mistral. none leaves it in the reply's text."""
    steps_in_flight: int | None = Field(default=None, ge=1, le=16)
    """Steps on a route at once. Default: one per node, or one where the nodes share a CPU under `up`."""


class SwarmSettings(ModelSettings):
    peer: tuple[values.Multiaddr, ...] = ()
    """Address of any node of the swarm to join; repeat for more."""
    peer_dir: UserPath | None = None
    """Shared folder in which nodes leave their addresses, in place of --peer."""
    listen: values.ListenAddress = "127.0.0.1"
    """IP address, with or without :PORT, for swarm traffic."""
    announce: values.ListenAddress | None = None
    """Address, with or without :PORT, at which others reach this process, if a NAT or container hides it."""
    port_range: values.PortRange | None = None
    """Ports to choose from where none is given, as FIRST-LAST. Default: any free one."""


class GatewaySettings(GatewayOptions):
    worker: tuple[values.GrpcAddress, ...] = ()
    """A worker's HOST:PORT or unix:/path; repeat for more. A name stands for all its addresses."""
    models_file: UserPath | None = None
    """Where the set of models is kept. `up` and `start` give it to their gateway, and carry out its loads."""


class WorkerSettings(SwarmSettings, WorkerOptions):
    model: str = Field(default_factory=str)
    """Hugging Face model id, a folder or a GGUF file. Default: wait for LocalAI to name one."""
    addr: values.GrpcAddress = "127.0.0.1:50051"
    """HOST:PORT or unix:/path of the gRPC server."""
    local: bool = False
    """Hold all blocks in this process and use no swarm."""
    gateway: values.HttpUrl | None = None
    """URL of a gateway to register with."""
    gateway_key: values.ApiKey | None = Field(default=None, repr=False)
    """An admin key of that gateway, where it has keys and no cluster secret."""
    tls_ca: UserPath | None = None
    """PEM file of the CA of an https gateway. Default: the system's."""

    @model_validator(mode="after")
    def _one_source_of_blocks(self) -> Self:
        # Without a model, LocalAI may still name the peers.
        if self.local == bool(self.peer or self.peer_dir) and (self.model or self.local):
            raise ValueError("give either --peer, to use a swarm, or --local, to hold the whole model")
        return self


class NodeSettings(SwarmSettings, StorageOptions):
    blocks: values.Span | None = None
    """Blocks to serve, as A:B (B not included). Default: the span that the swarm most needs."""
    num_blocks: Count | None = None
    """How many blocks to serve, where --blocks is not given. Default: as many as fit."""
    parts: Count | None = None
    """Serve so many blocks that this number of nodes holds the model, in place of --num-blocks."""
    announce_period: Seconds = 5
    """Seconds between announcements in the swarm; one is valid for four periods."""
    rebalance_after: Seconds = 60
    """Seconds that blocks must go unserved before a node without --blocks moves to them."""
    max_stock_step_tokens: Count = 8192
    """Most tokens in one step of a stock Petals client, which sends its whole prompt at once."""

    @model_validator(mode="after")
    def _one_way_to_choose_blocks(self) -> Self:
        if sum(map(bool, (self.blocks, self.num_blocks, self.parts))) > 1:
            raise ValueError("give either --blocks or --num-blocks or --parts")
        return self
