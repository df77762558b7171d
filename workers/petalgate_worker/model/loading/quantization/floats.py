"""The matrices that a quantised checkpoint leaves in floats, such as the embedding, the head and routers."""

from petalgate_worker.model.block_formats import PackedWeight
from petalgate_worker.model.loading.quantization.stored import StoredModule
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec


class FloatMatrix(LinearMethod):
    """It stays in its stored type. Its product must not depend on the batch either: later layers round it."""

    def __init__(self, module: StoredModule, matrix: TensorSpec) -> None:
        self._source, self._matrix = module.tensors.source, matrix
        # Until the tensors' names are known, a tied pair counts once.
        self.stored_name = f"{module.name}.weight" if module.tensors.listed else min(matrix.stored_names)
        if all(matrix.stored_names.values()):
            # Several matrices are cut from that tensor.
            self.stored_name = matrix.name
        config = self._source.config
        halved = config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")
        self.memory_bytes = matrix.shape.numel() * (2 if halved else 4)

    @property
    def shards(self) -> set[str]:
        return self._source.shards_for(self._matrix)

    def load(self) -> PackedWeight:
        stored = self._source.read(self._matrix)
        return PackedWeight.from_floats(stored.float() if stored.itemsize > 4 else stored.clone())
