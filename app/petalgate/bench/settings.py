"""The options of the `bench` commands."""

from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator

from petalgate_common.config.settings import Settings
from petalgate_common.config.values import COMMA_SEPARATED, Count, HttpUrl, Seconds, UserPath

MAX_STREAMS = 4096
MAX_TOKENS = 2**20

_Sweep = Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_STREAMS)], ...], COMMA_SEPARATED]


class ServeSettings(Settings):
    url: HttpUrl = "http://127.0.0.1:8000"
    """The server under test, with or without /v1."""
    api_key: SecretStr | None = None
    """Sent as a bearer token."""
    model: str | None = None
    """The model to ask for. Default: the first that the server lists."""
    endpoint: Literal["completions", "chat"] = "completions"
    """The route to load."""
    concurrency: _Sweep = Field(default_factory=lambda: (1, 4, 16), min_length=1)
    """Requests at once; each value is one level of the sweep. Default: 1,4,16."""
    rate: float | None = Field(default=None, ge=0.001, allow_inf_nan=False)
    """Poisson arrivals per second, which --concurrency then caps. Default: a closed loop."""
    num_requests: Count | None = None
    """Requests per level. Default: four times its concurrency."""
    prompt_words: int = Field(default=32, ge=1, le=MAX_TOKENS)
    """Random words per prompt, each about one token."""
    max_tokens: Count = 64
    """Tokens to ask for in each reply."""
    temperature: float = Field(default=1, ge=0, le=2)
    """Sampling temperature."""
    ignore_eos: bool = True
    """Send ignore_eos, so that all replies have one length. Some servers refuse it."""
    seed: int | None = None
    """Seed of the prompts and arrivals. Default: random, so that a second run hits no cache."""
    request_timeout: Seconds = 600
    """Seconds after which a request counts as an error."""
    label: str | None = None
    """This run's name in plots and in TensorBoard. Default: the model."""
    output: UserPath | None = None
    """File for the results as JSON; - is standard output."""
    plot: UserPath | None = None
    """File for the plot: .png, .svg or .pdf."""
    compare: tuple[UserPath, ...] = ()
    """An earlier --output file to draw on the same plot; repeat for more."""
    server_command: str | None = Field(default=None, min_length=1)
    """Shell command that starts the server. Its log is merged, and it is stopped afterwards."""
    startup_timeout: Seconds = 600
    """Seconds that --server-command has to give its first reply."""
    logdir: UserPath | None = None
    """Folder for TensorBoard events: the results, and the server's CPU, memory and GPU use."""
    tensorboard_port: int | None = Field(default=None, ge=1, le=65535)
    """Serve --logdir on this port of 127.0.0.1, during the run and then until Ctrl-C."""

    @model_validator(mode="after")
    def _options_have_what_they_need(self) -> Self:
        if self.tensorboard_port and not self.logdir:
            raise ValueError("--tensorboard-port needs --logdir")
        if self.compare and not self.plot:
            raise ValueError("--compare needs --plot")
        if self.num_requests and not self.rate and self.num_requests < max(self.concurrency):
            raise ValueError(f"--num-requests is too few to keep {max(self.concurrency)} clients busy")
        if self.api_key and not self.api_key.get_secret_value().isprintable():
            raise ValueError("--api-key holds a line break or another control character")
        return self


class PlotSettings(Settings):
    compare: tuple[UserPath, ...] = Field(min_length=1)
    """An --output file of `bench serve`; repeat for more."""
    plot: UserPath
    """File for the plot: .png, .svg or .pdf."""


class TransportSettings(Settings):
    tokens_per_request: int = Field(default=1000, ge=1, le=MAX_TOKENS)
    """Tokens in each stream, one per gRPC message."""
    batch_size: int = Field(default=10, ge=1, le=MAX_STREAMS)
    """Streams at once, over all replicas."""
    num_replicas: int = Field(default=1, ge=1, le=64)
    """Synthetic worker processes."""
    num_trials: Count = 5
    """Trials of each path."""
    trial_runtime: Seconds = 2
    """Seconds per trial; streams that have begun by then are read to their end."""
    io_mode: Literal["sync", "async"] = "async"
    """The workers' gRPC server: a thread per stream, or asyncio as in real workers."""
    socket_type: Literal["uds", "local_tcp"] = "uds"
    """What the workers listen on: a Unix socket, or TCP on 127.0.0.1."""
    output: UserPath | None = None
    """File for the results as JSON; - is standard output."""
