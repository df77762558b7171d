"""The part of the gateway's `/admin/status` that a launcher reads."""

from pydantic import BaseModel


class _Worker(BaseModel):
    address: str
    model: str | None
    state: str
    missing_blocks: list[tuple[int, int]]
    pid: int | None


class _Node(BaseModel):
    peer_id: str
    pid: int | None


class _Model(BaseModel):
    id: str
    ready: bool
    window: int


class GatewayStatus(BaseModel):
    workers: list[_Worker]
    nodes: list[_Node]
    models: list[_Model] = []

    def context_length(self, name: str) -> int:
        """0 while the model is not served."""
        return next((model.window for model in self.models if model.id == name and model.ready), 0)
