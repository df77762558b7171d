"""The options of `status` and `chat`."""

from typing import Annotated

from pydantic import Field

from petalgate_common.config.settings import POSITIONAL, Settings, allowing_json_field
from petalgate_common.config.values import ApiKey, HttpUrl, UserPath


class ClientSettings(Settings):
    url: HttpUrl = "http://127.0.0.1:8000"
    """The gateway, with or without /v1."""
    # A list, as the gateway's is, since the two share a variable and a config key.
    api_key: tuple[ApiKey, ...] = Field(default=(), repr=False)
    """The key, if the gateway needs one. Of several, the first is used."""
    ca_file: UserPath | None = None
    """PEM file of the certificate to trust for an https URL. Default: those that the system trusts."""


with allowing_json_field():

    class StatusSettings(ClientSettings):
        watch: bool = False
        """Show it afresh every second, until Ctrl-C."""
        json: bool = False  # type: ignore[assignment]
        """Print /admin/status as it is; with --watch, on one line each time."""


class ChatSettings(ClientSettings):
    prompt: Annotated[str | None, POSITIONAL] = None
    """One message to answer, in place of a conversation. Piped text is added to it."""
    model: str | None = None
    """The model to ask. Default: the only chat model that is served."""
    system: str | None = None
    """The system prompt. Default: the model's own."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """Sampling temperature. Default: the model's own."""
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    """Most tokens in a reply. Default: up to the context length."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Seed of the sampling. Default: random."""
