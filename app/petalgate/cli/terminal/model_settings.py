"""The options of `petalgate models`."""

from typing import Annotated

from pydantic import Field

from petalgate.cli.terminal.settings import ClientSettings
from petalgate_common.config.settings import FLAG_ONLY, POSITIONAL, allowing_json_field
from petalgate_common.config.values import Quantize, Size

with allowing_json_field():

    class ListSettings(ClientSettings):
        model: Annotated[str | None, POSITIONAL, FLAG_ONLY] = None
        """The one model to show."""
        json: bool = False  # type: ignore[assignment]
        """Print JSON in place of the table."""


class OneModelSettings(ClientSettings):
    model: Annotated[str, POSITIONAL, FLAG_ONLY] = Field(min_length=1)
    """A model as --model gives it, or its short name. A path is on the gateway's machine."""


class PullSettings(OneModelSettings):
    alias: Annotated[str | None, FLAG_ONLY] = None
    """A short name by which clients can ask for the model."""
    revision: Annotated[str | None, FLAG_ONLY] = None
    """Branch, tag or commit of a hub model."""


class LoadSettings(PullSettings):
    idle_timeout: Annotated[float | None, FLAG_ONLY] = Field(default=None, ge=0, allow_inf_nan=False)
    """Seconds without a request after which it is unloaded until the next; 0 for never. Default: that of `up`."""
    quantize: Annotated[Quantize | None, FLAG_ONLY] = None
    """How to hold the blocks' weights."""
    max_context: Annotated[int | None, FLAG_ONLY] = Field(default=None, ge=2)
    """Most tokens of prompt and reply together. Default: the cluster's --max-context."""
    max_memory: Annotated[Size | None, FLAG_ONLY] = None
    """Most memory for its weights and KV caches on each device. Default: what the other models leave."""
