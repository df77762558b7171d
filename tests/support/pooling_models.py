"""Tiny embedding and reranking models, with random weights and a token for each letter."""

import json
import string

import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_SEQ_LENGTH = 48
POSITIONS = 64
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS)]


def tiny_model(folder, architecture="BertModel", **config):
    """As transformers saves it, with none of the files of sentence-transformers."""
    model_class = getattr(transformers, architecture)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"vocab_size": len(_VOCABULARY), "max_position_embeddings": POSITIONS, "pad_token_id": 0}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**shape | {"initializer_range": 0.2} | config))
    model.save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(_VOCABULARY)}
    inputs = ["input_ids", *["token_type_ids"] * architecture.startswith("Bert"), "attention_mask"]
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, model_input_names=inputs)
    tokenizer.save_pretrained(folder)
    return folder


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def modules(*names):
    return [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]


def tiny_embedder(folder, architecture="BertModel", **config):
    """In the format of sentence-transformers 2, which most of the hub's models have."""
    files = {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "sentence_bert_config.json": {"max_seq_length": MAX_SEQ_LENGTH, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
    }
    return write_json(tiny_model(folder, architecture, **config), files)


def tiny_reranker(folder, **config):
    return tiny_model(folder, "BertForSequenceClassification", **{"num_labels": 1, **config})
