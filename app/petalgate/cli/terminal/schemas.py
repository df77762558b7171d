"""The parts of a gateway's responses that `petalgate chat` reads."""

from pydantic import BaseModel


class _Model(BaseModel):
    id: str
    # An earlier gateway gives neither. A short name's `root` is its model's id.
    kind: str | None = None
    root: str | None = None


class ModelList(BaseModel):
    data: list[_Model]


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    delta: _Delta
    finish_reason: str | None = None


class _Usage(BaseModel):
    completion_tokens: int


class _Error(BaseModel):
    message: str


class ChatChunk(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Error | None = None
