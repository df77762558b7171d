"""Runs a padded batch through transformers' model, and pools each row into a vector or a score."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from petalgate_common.errors import StartupError
from petalgate_common.model_store.hashes import file_digest
from petalgate_worker.model.loading.tensor_files import TensorFiles
from petalgate_worker.pooling.source import PoolingSource
from petalgate_worker.pooling.spec import Dense, Normalize, Truncate, refusal
from petalgate_worker.pooling.tokenizer import PoolingTokenizer, Tokenized

_log = logging.getLogger(__name__)

_Layer = Callable[[torch.Tensor], torch.Tensor]
# How far padding may move a result, as a share of its largest value, by the bytes of a number.
_PADDING_TOLERANCE = {4: 1e-4, 2: 5e-2}


class PoolingModel:
    """Owns the weights. Only the compute thread makes and calls it."""

    def __init__(
        self, source: PoolingSource, tokenizer: PoolingTokenizer, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec = source.spec
        self._device = device
        self._skipped_tokens = 0 if source.spec.include_prompt else tokenizer.prompt_length
        self._model = _load(source, dtype).to(device)
        # A decoder's classifier finds each row's last token by this id.
        if getattr(self._model.config, "pad_token_id", None) is None:
            self._model.config.pad_token_id = tokenizer.pad_id
        self._pad_id: int = self._model.config.pad_token_id or 0
        self._layers = [_load_layer(source, layer, device) for layer in source.spec.layers]
        dense = [file_digest(source.dense_weights(x)) for x in source.spec.layers if isinstance(x, Dense)]
        traits = source.checkpoint.fingerprint(), source.spec, dense
        self.fingerprint = hashlib.sha256(repr(traits).encode()).hexdigest()
        # False for a model in which padding changes the result. Its batches hold rows of one length.
        self.allows_padding = self._check(source, tokenizer, _PADDING_TOLERANCE[dtype.itemsize])

    @torch.inference_mode()
    def run(self, rows: Sequence[Tokenized]) -> NDArray[np.float32]:
        """A vector for each row. That of a reranker has one value."""
        lengths = [len(row.token_ids) for row in rows]
        ids = np.full((len(rows), max(lengths)), self._pad_id, np.int64)
        for target, row, length in zip(ids, rows, lengths, strict=True):
            target[:length] = row.token_ids
        positions = torch.arange(ids.shape[1], device=self._device)
        mask = positions < torch.tensor(lengths, device=self._device)[:, None]
        inputs = {"input_ids": torch.from_numpy(ids).to(self._device), "attention_mask": mask.long()}
        if any(row.second_segment for row in rows):
            starts = torch.tensor([row.second_segment or ids.shape[1] for row in rows], device=self._device)
            inputs["token_type_ids"] = (mask & (positions >= starts[:, None])).long()
        output = self._model(**inputs, return_dict=True)
        if self._spec.kind == "rerank":
            vectors: torch.Tensor = self._spec.activation()(output.logits.float())
        else:
            states, pooled = output.last_hidden_state.float(), mask & (positions >= self._skipped_tokens)
            vectors = torch.cat([_pool(mode, states, pooled) for mode in self._spec.modes], dim=-1)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors.cpu().numpy()

    def _check(self, source: PoolingSource, tokenizer: PoolingTokenizer, tolerance: float) -> bool:
        """Refuses a model that cannot run, and tells whether a row is the same beside a longer one."""
        document = "a river" if source.kind == "rerank" else None
        short, long = (tokenizer.encode(text, document) for text in ("a", "a river and a sea " * 4))
        try:
            alone, padded = self.run([short])[0], self.run([short, long])[0]
        except Exception as error:
            raise refusal(source.checkpoint, f"a first batch failed ({str(error)[:200]})") from error
        if not np.isfinite(alone).all():
            raise refusal(source.checkpoint, "its results are not finite (try --dtype float32)")
        if np.abs(alone - padded).max() <= tolerance * max(np.abs(alone).max(), 1):
            return True
        _log.info("padding changes the results of %s, so only texts of one length share a batch", source.name)
        return False


def _pool(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`states` is [rows, tokens, hidden], and `mask` marks the tokens that count."""
    weights = mask.float()
    ranks = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = (weights if mode == "cls" else weights * ranks).argmax(dim=1)
        return states[torch.arange(len(states), device=mask.device), chosen]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    if mode == "weightedmean":
        weights = weights * ranks
    total = weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
    summed = (weights[:, None] @ states)[:, 0]
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _load(source: PoolingSource, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model, report = source.auto_class.from_pretrained(
            source.checkpoint.folder,
            config=source.config,
            dtype=dtype,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        raise refusal(source.checkpoint, f"transformers cannot load it ({str(error)[:200]})") from error
    # transformers fills a missing tensor with random numbers. An embedding never reads BERT's pooler.
    unused = ("pooler.",) if source.kind == "embedding" else ()
    if missing := [name for name in report["missing_keys"] if not name.startswith(unused)]:
        raise source.checkpoint.lacks(min(missing))
    return model.eval()


def _load_layer(source: PoolingSource, layer: Dense | Normalize | Truncate, device: torch.device) -> _Layer:
    if isinstance(layer, Normalize):
        return torch.nn.functional.normalize
    if isinstance(layer, Truncate):
        return lambda vectors: vectors[:, : layer.dimensions]
    path, files = source.dense_weights(layer), TensorFiles()
    linear = torch.nn.Linear(layer.in_features, layer.out_features, layer.bias, device)
    try:
        linear.load_state_dict({n.removeprefix("linear."): files.map(path, n) for n in files.names(path)})
    except RuntimeError as error:
        raise StartupError(f"{path} does not fit its config.json: {' '.join(str(error).split())}") from error
    return torch.nn.Sequential(linear, layer.activation())
