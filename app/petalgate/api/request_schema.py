"""The base class of every request body, and the limits on tools that all APIs share."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from petalgate.pool.errors import InvalidRequestError

MAX_TOOLS = 512
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class RequestSchema(BaseModel):
    """A null is the same as an absent field, and an unknown field is ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    # Unsupported options that would change the output, each with the values at which it has no effect.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        for key in cls.refused.keys() & data.keys():
            if data[key] not in cls.refused[key]:
                raise InvalidRequestError(f"{key} is not supported", key)
        return data
