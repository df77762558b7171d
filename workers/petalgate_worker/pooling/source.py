"""Recognises an embedding or reranking model, and knows its files and its memory without reading weights."""

import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.models.auto import modeling_auto

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading import hub
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.pooling.spec import MODEL_FILE, MODULES_FILE, Dense, Kind, read_spec, refusal

_log = logging.getLogger(__name__)

# The most tokens of a batch, padding included. One longer text is a batch by itself.
# A CPU is no faster on a larger batch, whose activations leave its cache.
BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# transformers converts these where there is no tokenizer.json.
_VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model"),
)
# Their positions start after the padding token's, so two rows of the table are never used.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod")
# transformers gives a huge number for a tokenizer that states no limit.
_LONGEST_STATED = 2**24
_UNSTATED_LENGTH = 512


class PoolingSource:
    """An embedding or reranking model's files. Any thread may call it, one at a time."""

    def __init__(self, checkpoint: SafetensorsSource, kind: Kind) -> None:
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.kind = kind
        # The commit on the hub; None for a folder.
        self.revision = checkpoint.revision
        self.spec = read_spec(checkpoint, kind)
        self.config = self._read_config()
        # Longer texts are cut to this many tokens.
        self.context_length = self._read_context_length()

    @property
    def auto_class(self) -> Any:
        if self.kind == "rerank":
            return transformers.AutoModelForSequenceClassification
        # Of an encoder-decoder such as T5, only the encoder is used.
        halved = self.config.model_type in ("t5", "mt5", "umt5")
        return transformers.AutoModelForTextEncoding if halved else transformers.AutoModel

    def memory_bytes(
        self, dtype: torch.dtype, max_context: int | None = None, device_type: str = "cuda"
    ) -> int:
        """The weights, and the activations of the largest batch."""
        config, length = self.config, min(self.context_length, max_context or self.context_length)
        hidden = config.hidden_size
        inner = (getattr(config, key, None) for key in ("intermediate_size", "d_ff", "hidden_dim"))
        width = next((size for size in inner if isinstance(size, int)), 4 * hidden)
        # A fused attention holds only its mask. Another holds each head's scores, their bias and their softmax.
        fused = self._skeleton.config._attn_implementation == "sdpa"
        scores = length * (1 if fused else 3 * getattr(config, "num_attention_heads", 1))
        activations = max(BATCH_TOKENS[device_type], length) * (8 * hidden + 3 * width + scores)
        weights = sum(parameter.numel() for parameter in self._skeleton.parameters())
        dense = sum((layer.in_features + 1) * layer.out_features for layer in self._dense_layers())
        return int((weights + activations) * dtype.itemsize + dense * torch.float32.itemsize)

    def fetch(self) -> None:
        """Makes sure that the tokenizer and the weights are on this machine, in one format only."""
        checkpoint = self.checkpoint
        for name in (*_TOKENIZER_EXTRAS, "chat_template.jinja"):
            checkpoint.find(name)
        if not checkpoint.find("tokenizer.json") and not [*filter(checkpoint.find, _VOCABULARIES)]:
            checkpoint.require("tokenizer.json")
        for shard in checkpoint.shards:
            checkpoint.require(shard)
        for layer in self._dense_layers():
            self.dense_weights(layer)

    def dense_weights(self, layer: Dense) -> Path:
        safe, old = (
            str(PurePosixPath(layer.path, name)) for name in ("model.safetensors", "pytorch_model.bin")
        )
        return self.checkpoint.find(safe) or self.checkpoint.find(old) or self.checkpoint.require(safe)

    def _dense_layers(self) -> Iterator[Dense]:
        return (layer for layer in self.spec.layers if isinstance(layer, Dense))

    @cached_property
    def _skeleton(self) -> Any:
        try:
            with torch.device("meta"):
                return self.auto_class.from_config(self._read_config(), trust_remote_code=False)
        except Exception as error:
            raise refusal(self.checkpoint, f"transformers cannot build it ({str(error)[:200]})") from error

    def _read_config(self) -> Any:
        checkpoint = self.checkpoint
        model_type = checkpoint.config.get("model_type")
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            raise refusal(
                checkpoint,
                f"its type is {model_type}, which transformers {transformers.__version__} does not have, "
                "and code in a model's folder is never run",
            )
        if checkpoint.config.get("quantization_config"):
            raise refusal(checkpoint, "it has a quantization_config")
        # Such models bring their own code under BERT's name, and transformers' BERT would ignore the key.
        positions = checkpoint.config.get("position_embedding_type") or "absolute"
        if positions != "absolute" and "bert" in model_type and "modernbert" not in model_type:
            raise refusal(checkpoint, f"its position_embedding_type is {positions}")
        try:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except Exception as error:
            raise refusal(checkpoint, f"its config.json is invalid ({error})") from error
        if self.kind == "rerank" and config.num_labels != 1:
            raise refusal(
                checkpoint, f"it classifies into {config.num_labels} labels, and a reranker has one"
            )
        if not all(isinstance(getattr(config, key, None), int) for key in ("hidden_size", "vocab_size")):
            raise refusal(checkpoint, f"its type is {model_type}, which is not a model of text alone")
        config.use_cache = config.output_hidden_states = config.output_attentions = False
        return config

    def _read_context_length(self) -> int:
        config = self.config
        positions = getattr(config, "max_position_embeddings", None)
        if isinstance(positions, int) and any(name in config.model_type for name in _OFFSET_POSITIONS):
            positions -= 2
        if stated := self.spec.max_seq_length:
            # Only a table of positions cannot be read past its end.
            limits = [stated, None if getattr(config, "rope_parameters", None) else positions]
        else:
            limits = [self.checkpoint.read_json("tokenizer_config.json").get("model_max_length"), positions]
        usable = (limit for limit in limits if isinstance(limit, int) and 0 < limit <= _LONGEST_STATED)
        return min(usable, default=_UNSTATED_LENGTH)


def open_pooling_model(
    model: str, revision: str | None = None, folder: Path | None = None
) -> PoolingSource | None:
    """None for a model that generates text, and for one that cannot be found: `open_source` says why."""
    try:
        checkpoint = open_source(model, revision, folder)
    except StartupError:
        return None
    return as_pooling_model(checkpoint)


def as_pooling_model(checkpoint: WeightSource) -> PoolingSource | None:
    """For a model that generates text, this asks the hub one question, once."""
    if not isinstance(checkpoint, SafetensorsSource):
        return None
    architecture = _architecture(checkpoint)
    if architecture.endswith("ForSequenceClassification"):
        return PoolingSource(checkpoint, "rerank")
    if _is_encoder(checkpoint):
        return PoolingSource(checkpoint, "embedding")
    if not _has_modules(checkpoint):
        return None
    # A reranker that answers "yes" or "no" is a language model, and clients read its logprobs.
    if can_generate(checkpoint) and checkpoint.read_json(MODEL_FILE).get("model_type") == "CrossEncoder":
        return None
    return PoolingSource(checkpoint, "embedding")


def can_generate(checkpoint: WeightSource) -> bool:
    """Some embedding models are saved as the language model that they were trained from."""
    return _architecture(checkpoint).endswith(_GENERATING)


def _architecture(checkpoint: WeightSource) -> str:
    names = checkpoint.config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _is_encoder(checkpoint: SafetensorsSource) -> bool:
    config = checkpoint.config
    return (
        _architecture(checkpoint).endswith(("Model", "ForMaskedLM"))
        and not can_generate(checkpoint)
        and str(config.get("model_type")) in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not (config.get("is_decoder") or config.get("is_encoder_decoder"))
    )


def _has_modules(checkpoint: SafetensorsSource) -> bool:
    """A chat model in the cache must start while the hub is down, so this neither retries nor fails."""
    if (checkpoint.folder / MODULES_FILE).is_file():
        return True
    repo, commit = checkpoint.name, checkpoint.revision
    if not commit or hub.is_marked_absent(repo, commit, MODULES_FILE):
        return False
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, MODULES_FILE, revision=commit))
    except Exception as error:
        if hub.is_absent(error):
            hub.mark_absent(repo, commit, MODULES_FILE)
        else:
            _log.warning(
                "the hub did not say whether %s is an embedding model; it is served as a chat model", repo
            )
        return False
    return True
